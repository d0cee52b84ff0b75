#include "hipblocks.h"

namespace hipblocks {

__global__ void sum_kernel(const float* values, unsigned count, float* total) {
  const unsigned index = blockIdx.x * block_size + threadIdx.x;
  float partial = index < count ? values[index] : 0.0f;
  // A wavefront has 64 lanes on gfx9 and 32 on gfx10, so the targets get different code.
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    partial += __shfl_down(partial, distance);
  }
  if (threadIdx.x % warpSize == 0) atomicAdd(total, partial);
}

hipError_t sum(const float* values, unsigned count, float* total, hipStream_t stream) {
  sum_kernel<<<count_blocks(count), block_size, 0, stream>>>(values, count, total);
  return hipGetLastError();
}

}  // namespace hipblocks
