// The launchers of the TMA kernels, each in the file of its kernel. They queue work and return.
#pragma once

#include "gpu/cuda/common/runtime.h"
#include "gpu/cuda/tma/arguments.h"

namespace blocksparse::cuda::tma {

// A channels-last tensor of 16-bit elements, and the boxes that are cut from it.
struct Boxes {
  int32_t channels, box_channels;
  int32_t sizes[kAxes];
  int32_t lengths[kAxes], steps[kAxes];  // a box takes every step-th position, this many times
};
TensorMap make_tensor_map(const void* tensor, const Boxes& boxes);

struct Grid {
  int32_t blocks, warps, shared_bytes;  // not counting the warp that loads
};

void pack_weights(const Queue& queue, const Fragments& table, const void* filter, void* packed);
void convolve(const Queue& queue, int32_t dtype, int shape, const Grid& grid, const Convolution& job,
              const TensorMap& sources, const bs_epilogue& epilogue);

void correlate(const Queue& queue, int32_t dtype, const Grid& grid, const Correlation& pass, const TensorMap& sources,
               const TensorMap& gradients);
void add_partial_sums(const Queue& queue, int32_t dtype, const Fragments& table, const float* partial_sums,
                      int32_t partial_count, void* filter_gradient);

}  // namespace blocksparse::cuda::tma
