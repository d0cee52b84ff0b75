// Compiles with nvcc and hipcc. Without a GPU, saxpy_run fails instead of falling back to the CPU.
#include "kernel.h"

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#define BACKEND "rocm"
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define BACKEND "cuda"
#endif

__global__ void saxpy(float a, const float *x, float *y, size_t count) {
  size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) {
    y[i] += a * x[i];
  }
}

const char *saxpy_backend(void) { return BACKEND; }

const char *saxpy_run(float a, const float *x, float *y, size_t count) {
  const size_t bytes = count * sizeof(float);
  const unsigned threads = 256, blocks = static_cast<unsigned>(count / threads + 1);
  float *buffer = nullptr;
  GPU(Error_t) status = GPU(Malloc)(&buffer, 2 * bytes + 1);
  const auto is_ok = [&] { return status == GPU(Success); };
  if (is_ok()) status = GPU(Memcpy)(buffer, x, bytes, GPU(MemcpyHostToDevice));
  if (is_ok()) status = GPU(Memcpy)(buffer + count, y, bytes, GPU(MemcpyHostToDevice));
  if (is_ok()) {
    saxpy<<<blocks, threads>>>(a, buffer, buffer + count, count);
    status = GPU(GetLastError)();
  }
  if (is_ok()) status = GPU(Memcpy)(y, buffer + count, bytes, GPU(MemcpyDeviceToHost));
  static_cast<void>(GPU(Free)(buffer));
  return is_ok() ? nullptr : GPU(GetErrorString)(status);
}
