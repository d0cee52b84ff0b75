# Builds a small HIP library for each gfx target as a distribution builds ROCm: from a source
# archive, with patches. Each phase is a step, so it is timed separately.
#
# The runner needs hipcc, CMake, ninja and patch, and no GPU. On Debian 12:
#   apt-get install hipcc libamdhip64-dev rocm-device-libs cmake ninja-build patch
#
#   gridci run workflows/rocm-build.yml
name: ROCm build
on: [push, pull_request]

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: [self-hosted, linux]
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        gpu-target: [gfx906, gfx908, gfx90a, gfx1030]
    env:
      GPU_TARGET: ${{ matrix.gpu-target }}
      # Without this, hipcc uses nvcc if it is installed.
      HIP_PLATFORM: amd
    steps:
      - uses: actions/checkout@v4
      - name: Make the source archive
        run: tar --create --gzip --file hipblocks.tar.gz --directory workflows/hipblocks source
      - name: Unpack
        run: tar --extract --verbose --file hipblocks.tar.gz
      - name: Patch
        run: |
          for patch in workflows/hipblocks/patches/*.patch; do
            patch --batch --forward --fuzz=0 --strip=1 --directory=source <"$patch"
          done
      - name: Configure
        run: >-
          cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=hipcc
          -DCMAKE_CXX_FLAGS="--offload-arch=$GPU_TARGET"
      - name: Compile
        run: ninja -C build --verbose
      - name: Install, and check that the library has code for the target
        run: |
          cmake --install build --prefix image
          grep --count "amdgcn-amd-amdhsa--$GPU_TARGET" image/lib/libhipblocks.so.1
      - uses: actions/upload-artifact@v4
        with:
          name: hipblocks-${{ matrix.gpu-target }}
          path: image
          if-no-files-found: error
