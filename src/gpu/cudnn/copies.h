// The launchers of the copies around cuDNN, which queue work and return.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

// Dense tensors of one layout that differ in their channels alone.
struct ImageShape {
  int64_t batch, positions;
  bool channels_last;
};

// One term of a result channel: a column of the partial results that start at `offset` elements into the scratch.
struct Term {
  int64_t offset;
  int32_t width, column;
};

struct Combination {
  ImageShape shape;
  int32_t channels;
  void* result;
  bool adds_result;  // it already holds a term
  const void* scratch;
  const int32_t* first_terms;  // of each channel, and then the end
  const Term* terms;
  bs_epilogue epilogue;
};

// A block's weights in the filter and in a copy, which may hold them as [output][tap][input].
struct WeightMove {
  int64_t first_in_copy;
  int32_t first_in_filter, count, inputs;
  bool inputs_last;
};

void gather_channels(const Queue& queue, int32_t dtype, const ImageShape& shape, const void* from,
                     int32_t from_channels, Table<int32_t> channels, void* to);
// Adds each result's terms in float32, in a fixed order, and applies the epilogue.
void combine(const Queue& queue, int32_t dtype, const Combination& job);
// `moves` are in the order of the copy, which has `count` elements.
void move_weights(const Queue& queue, int32_t dtype, Table<WeightMove> moves, int64_t count, int32_t taps, bool to_copy,
                  void* filter, void* copy);

}  // namespace blocksparse::cuda
