// The launchers of the FMA kernels, which queue work and return.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

constexpr int kFmaThreads = 128;
constexpr int kFmaSteps = 32;            // (feed, tap) pairs in shared memory at a time
constexpr int kCorrelatePositions = 64;  // of a tile, at a time

void fma_convolve(const Queue& queue, int32_t dtype, int32_t lanes, const Convolution& job, const ChannelGrid& grid,
                  const void* filter);
void fma_correlate(const Queue& queue, int32_t dtype, int32_t lanes, const Correlation& job, const ChannelGrid& grid,
                   Table<UpdatItem> spans, int32_t blocks_of_span);

}  // namespace blocksparse::cuda
