# Builds a small Python extension with each Python, compiler and GPU toolkit on the machine, then
# tests each wheel in a second matrix. It needs only python3, cc and git.
#
#   gridci run workflows/quickstart.yml
name: Quickstart
on: [push, pull_request]

defaults:
  run:
    working-directory: workflows/saxpy

jobs:
  discover:
    runs-on: self-hosted
    outputs:
      builds: ${{ steps.find.outputs.builds }}
      tests: ${{ steps.find.outputs.tests }}
    steps:
      - uses: actions/checkout@v4
      - name: Find the Pythons, compilers and GPU toolkits
        id: find
        run: python3 discover.py

  build:
    needs: discover
    runs-on: self-hosted
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.discover.outputs.builds) }}
    name: build (${{ matrix.python-version }}, ${{ matrix.compiler }}, ${{ matrix.backend }})
    steps:
      - uses: actions/checkout@v4
      - name: Build the wheel
        env:
          PYTHON: ${{ matrix.python }}
        run: '"$PYTHON" build.py --backend ${{ matrix.backend }} --cc ${{ matrix.compiler }}'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python-version }}-${{ matrix.compiler }}-${{ matrix.backend }}
          path: workflows/saxpy/dist/*.whl
          if-no-files-found: error

  # A GPU wheel is tested only if the machine has such a GPU.
  test:
    needs: [discover, build]
    runs-on: [self-hosted, "${{ matrix.gpu-request }}"]
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.discover.outputs.tests) }}
    name: test (${{ matrix.python-version }}, ${{ matrix.compiler }}, ${{ matrix.backend }})
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ matrix.python-version }}-${{ matrix.compiler }}-${{ matrix.backend }}
          path: workflows/saxpy/dist
      - name: Test the wheel
        env:
          PYTHON: ${{ matrix.python }}
          SAXPY_BACKEND: ${{ matrix.backend }}
        run: |
          "$PYTHON" -m zipfile --extract dist/*.whl site
          PYTHONPATH=site "$PYTHON" -m unittest --verbose
