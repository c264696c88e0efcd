// Packing and storing wait for memory, and the products between them do not use it. So each step of a product fetches
// a little of what comes after it: its band's results, and then the next band's sources.
#pragma once

#include <cstdint>

namespace blocksparse::cpu {

struct Stretch {
  uintptr_t start;
  int64_t bytes;
};

// The stretches that are left. Kernels use them up.
struct Lookahead {
  Stretch *next, *end;
  int64_t step_bytes;
};

// Lists some pixels of a channels-last tensor from `to` on, with neighbours joined, and returns the new end.
inline Stretch* list_stretches(const void* tensor, const int64_t* offsets, int64_t pixels, int64_t channels,
                               int64_t element_bytes, Stretch* to) {
  for (int64_t first = 0, end; first < pixels; first = end) {
    end = first + 1;
    if (offsets[first] < 0) continue;
    while (end < pixels && offsets[end] == offsets[end - 1] + channels) ++end;
    *to++ = {reinterpret_cast<uintptr_t>(tensor) + offsets[first] * element_bytes,
             (end - first) * channels * element_bytes};
  }
  return to;
}

}  // namespace blocksparse::cpu
