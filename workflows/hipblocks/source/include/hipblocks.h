// Every pointer is to device memory, and every call only queues its work on the stream.
#pragma once

#include <hip/hip_runtime.h>

namespace hipblocks {

constexpr unsigned block_size = 256;

constexpr unsigned count_blocks(unsigned count) { return count / block_size + 1; }

// Multiplies each value by `factor`.
hipError_t scale(float* values, unsigned count, float factor, hipStream_t stream);

// Adds the values to `*total`.
hipError_t sum(const float* values, unsigned count, float* total, hipStream_t stream);

}  // namespace hipblocks
