// The kernels for a depthwise layer on channels-last tensors, where the tensor cores would multiply mostly zeros. A
// thread takes a packet of neighbouring channels down a column of kRows results, so each row that it loads serves a
// whole stack of taps (common/stencil.h). The first-level cache serves the stacks beside it. The launchers queue work
// and return.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda::depthwise {

constexpr int kRows = 7;
constexpr int kRowAxis = 2;  // the host swaps the axes of an image whose rows run along another
constexpr int kConvolveThreads = 192, kCorrelateThreads = 256;
constexpr int kCorrelateChannels = 4;  // of a thread, which has sums for up to 25 taps of each

// What the filter gradient's registers allow: the side of a group of stacks, and the blocks on a multiprocessor.
constexpr int longest_side(int element_bytes) { return element_bytes == 2 ? 5 : 3; }
BS_ANYWHERE constexpr int resident_blocks(int side, int element_bytes) {
  return side == 3 && element_bytes == 2 ? 2 : 1;
}

struct TensorAxis {
  int32_t step, size;
  int64_t stride;  // in elements
};

// A thread block takes `block_columns` columns of a slab, which is some neighbouring packets of channels.
struct Columns {
  int32_t count, block_columns, channels;
  Magic by_slabs, by_slab_packets, by_count[kAxes], by_row_spacing;
  TensorAxis sources[kAxes], results[kAxes];
};

struct alignas(16) TapStack {
  int32_t shifts[kAxes];  // of its first tap's source
  int64_t offset;         // the same in elements
  int16_t height, first_tap, tap_step;
};

struct alignas(16) Phase {
  int32_t shifts[kAxes];  // of its results
  int64_t offset;
  int32_t first_stack, end_stack;
};

struct Convolution {
  Columns columns;
  const Phase* phases;
  int32_t phase_count;
  const TapStack* stacks;
  const void* source;
  const void* weights;  // [tap][channel]
  void* result;
};

// A block sums `side` stacks of up to `side` taps, over one split of the columns.
struct Correlation {
  Columns columns;
  const TapStack* stacks;  // filled up to whole groups with stacks of no height
  Magic by_groups;
  int32_t splits, taps;
  const void* source;
  const void* gradient;
  float* partial_sums;   // [split][tap][channel]
  const int32_t* pairs;  // of each channel
};

void convolve(const Queue& queue, int32_t dtype, int32_t blocks, const Convolution& job, const bs_epilogue& epilogue);
// `side` is 3 or the longest.
void correlate(const Queue& queue, int32_t dtype, int32_t side, int32_t blocks, const Correlation& job,
               void* filter_gradient);

}  // namespace blocksparse::cuda::depthwise
