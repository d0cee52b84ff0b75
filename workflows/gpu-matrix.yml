# Builds the quickstart's library for each Python version, CUDA or ROCm toolkit and compiler on CPU
# runners, and tests it on GPU runners.
#
# Every runner needs micromamba, which fetches Python, the compilers and CUDA from conda-forge.
# ROCm comes from the runner: /opt/rocm-VERSION, or the hipcc on its PATH (Debian 12 has 5.2).
# Each test cell is assigned one GPU that supports its toolkit.
#
# To run one build cell on any machine:
#   gridci run workflows/gpu-matrix.yml --job build --matrix python-version=3.12 \
#     --matrix toolkit=cuda=12.9 --matrix compiler=gcc
name: GPU matrix
on: [push, pull_request]

defaults:
  run:
    shell: bash
    working-directory: workflows/saxpy

jobs:
  build:
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    strategy: &cells
      fail-fast: false
      matrix:
        python-version: ["3.11", "3.12", "3.13"]
        toolkit: [cuda=12.9, cuda=13.0, rocm=5.2, rocm=6.4]
        compiler: [gcc, clang]
    env: &settings
      SAXPY_BACKEND: ${{ startsWith(matrix.toolkit, 'cuda') && 'cuda' || 'rocm' }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the toolchain
        run: ./toolchain.sh ${{ matrix.python-version }} ${{ matrix.compiler }} ${{ matrix.toolkit }}
      - name: Build the wheel
        run: python build.py --backend "$SAXPY_BACKEND" --cc "$CC" --cxx "$CXX"
      - uses: actions/upload-artifact@v4
        with:
          name: &wheel wheel-${{ matrix.python-version }}-${{ matrix.toolkit }}-${{ matrix.compiler }}
          path: workflows/saxpy/dist/*.whl
          if-no-files-found: error

  test:
    needs: build
    runs-on: [self-hosted, linux, gpus=1, "${{ matrix.toolkit }}"]
    timeout-minutes: 15
    strategy: *cells
    env: *settings
    steps:
      - uses: actions/checkout@v4
      - name: Install Python
        run: ./toolchain.sh ${{ matrix.python-version }}
      - uses: actions/download-artifact@v4
        with:
          name: *wheel
          path: workflows/saxpy/dist
      - name: Test the wheel on the GPU
        run: |
          python -m pip install --no-index dist/*.whl
          python -m unittest --verbose
