#include "hipblocks.h"

namespace hipblocks {

__global__ void scale_kernel(float* values, unsigned count, float factor) {
  const unsigned index = blockIdx.x * block_size + threadIdx.x;
  if (index < count) values[index] *= factor;
}

hipError_t scale(float* values, unsigned count, float factor, hipStream_t stream) {
  scale_kernel<<<count_blocks(count), block_size, 0, stream>>>(values, count, factor);
  return hipGetLastError();
}

}  // namespace hipblocks
