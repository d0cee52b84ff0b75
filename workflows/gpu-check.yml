# Checks that a job can access exactly the number of GPUs that it requested.
# The runner needs only the NVIDIA driver and python3.
#
#   gridci run workflows/gpu-check.yml
name: GPU check
on: workflow_dispatch

jobs:
  count:
    runs-on: [self-hosted, "gpus=${{ matrix.gpus }}"]
    strategy:
      fail-fast: false
      matrix:
        gpus: [0, 1]
    steps:
      - name: Ask the driver
        shell: python3 {0}
        run: |
          import ctypes

          NO_DEVICE = 100
          cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
          status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
          print(f"status {status}, {count.value} GPUs")
          assert status in (0, NO_DEVICE) and count.value == ${{ matrix.gpus }}
