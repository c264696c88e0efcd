// The pooling kernels, as their driver sees them.
#pragma once

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// The taps of one window, along one axis, that land in the image.
struct PoolSpan {
  int64_t first;  // as an offset in elements
  int64_t taps;
  float counted;  // the taps, with those in the padding if it counts
};

// Some channels of a row of outputs.
struct PoolRow {
  const float* image;
  float* output;
  int64_t channels, output_step;
  int64_t tap_steps[3];  // in elements
  PoolSpan depth, height;
  Table<PoolSpan> columns;
};

struct PoolingKernels {
  void (*maximum)(const PoolRow&);
  void (*average)(const PoolRow&);
};

}  // namespace blocksparse::cpu
