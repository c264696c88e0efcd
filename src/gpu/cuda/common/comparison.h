// Random tensors, and the comparison of two results on the device.
#pragma once

#include <cstdint>

#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {

// Uniform from -1/2 to 1/2. The values depend on the seed and on their places alone.
void fill_randomly(const Queue& queue, int32_t dtype, void* tensor, int64_t count, uint32_t seed);

// In the device's memory.
struct Findings {
  unsigned long long first_wrong = ~0ull, wrong_count = 0;
  int32_t has_stalled = 0;  // see Tensors::stall_flag
};

// An element is wrong unless |got - want| <= relative * |want| + allowed[its channel]. A NaN is always wrong.
struct Comparison {
  const void *got, *want;
  int64_t count, channel_stride, channels;
  const float* allowed;
  float relative;
  Findings* findings;
};

void compare(const Queue& queue, int32_t dtype, const Comparison& job);

}  // namespace blocksparse::cuda
