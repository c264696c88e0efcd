// The kernels of a batch norm in training, as the driver sees them. Memory bounds them all, so each is one sweep over a
// tile in the order of its rows, and keeps what it adds up in the first-level cache.
#pragma once

#include "blocksparse_batch_norm.h"
#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// Some rows of some channels. Its vectors start at its first channel, and are padded to whole cache lines.
struct NormTile {
  int64_t first_element, rows, row_step;
  int32_t channels;
  float *totals[2], *centre;
  // The activation's input is scale * (sums - mean) + beta, and the residual.
  const float *mean, *scale, *beta;
  float floor, ceiling;
  // The gradient of the sums is scale * (that of the activation's input) + slope * (sums - mean) + shift.
  const float *slope, *shift;
};

struct BatchNormKernels {
  // Of the differences from the tile's centre, which it sets, and of their squares. Plain squares would cancel under a
  // large mean.
  void (*total_moments)(const NormTile&, const bs_batch_norm&);
  void (*normalise)(const NormTile&, const bs_batch_norm&);
  // Of the gradient of the activation's input, and of that times (sums - mean). Writes the residual's gradient.
  void (*total_gradients)(const NormTile&, const bs_batch_norm&, const bs_batch_norm_gradients&);
  void (*gradient_of_sums)(const NormTile&, const bs_batch_norm&, const bs_batch_norm_gradients&);
};

}  // namespace blocksparse::cpu
