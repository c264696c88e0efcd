// The launchers of the persistent kernels, each in the file of its kernel. They queue work and return.
#pragma once

#include "gpu/cuda/persistent/arguments.h"

namespace blocksparse::cuda::persistent {

struct Grid {
  int32_t threads() const { return (warps + kLoadingWarps) * kWarpSize; }

  int32_t blocks, warps, shared_bytes;  // the warps that multiply
};

void pack_weights(const Queue& queue, int32_t dtype, const Fragments& table, const void* filter, void* packed);
void convolve(const Queue& queue, int32_t dtype, int shape, const Grid& grid, const Convolution& job,
              const bs_epilogue& epilogue);

void correlate(const Queue& queue, int32_t dtype, const Grid& grid, const Correlation& pass);
// No fragment has more than `most_partials`.
void add_partial_sums(const Queue& queue, int32_t dtype, const Fragments& table, const Partials* partials,
                      int32_t most_partials, const float* partial_sums, void* filter_gradient);

}  // namespace blocksparse::cuda::persistent
