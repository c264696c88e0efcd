// The launchers, each in the file of its kernel. They queue work and return.
#pragma once

#include "gpu/cuda/arguments.h"

namespace blocksparse::cuda {

// Where kernels go.
struct Queue {
  void* stream;
  int32_t most_blocks[2];  // along x and y
};

void fma_convolve(const Queue& queue, int32_t dtype, int32_t lanes, const Convolution& job, const ChannelGrid& grid,
                  const void* filter);
void fma_correlate(const Queue& queue, int32_t dtype, int32_t lanes, const Correlation& job, const ChannelGrid& grid,
                   Table<UpdatItem> spans, int32_t chunks);

void pack_weights(const Queue& queue, int32_t dtype, int shape, const Image& image, const Cells& cells,
                  const void* filter, void* packed);
void mma_convolve(const Queue& queue, int32_t dtype, int shape, const Convolution& job, const Cells& cells,
                  const Staging& staging, const void* packed);
void mma_correlate(const Queue& queue, int32_t dtype, int shape, const Correlation& job, const Cells& cells,
                   const Staging& staging, Table<Job> jobs, const WarpJob* warp_jobs);

// Adds the shares' partial sums in a fixed order. They are laid out as the filter, or by cells if `pairs` is given.
void sum_shares(const Queue& queue, int32_t dtype, const Correlation& job, const int32_t* pairs, int32_t cell_entries,
                void* filter_gradient);

void gather_channels(const Queue& queue, int32_t dtype, const Planes& planes, const void* from, int32_t from_channels,
                     Table<int32_t> channels, void* to);
// Adds each result's terms in float32, in a fixed order, then applies bias and activation.
void combine(const Queue& queue, int32_t dtype, const Combination& job);
// `moves` are in the order of the copy, which has `count` elements.
void move_weights(const Queue& queue, int32_t dtype, Table<WeightMove> moves, int64_t count, int32_t taps, bool to_copy,
                  void* filter, void* copy);

// The architecture of the code that the current device would run.
int32_t compiled_architecture();

}  // namespace blocksparse::cuda
