// Between the flat filter and a dense one, which has zeros outside the blocks.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

// The dense filter is [output][input][tap], or with `inputs_last` [output][tap][input].
struct Spreading {
  const int32_t* first_pairs;  // [output][input]: a pair of the flat filter, or -1
  const int32_t* next_pairs;   // of each pair: another with the same channels, or -1. Null if none has one
  int32_t count;               // of the dense weights
  Magic by_inputs, by_taps;
  bool inputs_last;
};

// Weights of the same channels are added.
void spread_weights(const Queue& queue, int32_t dtype, const Spreading& job, const void* flat, void* dense);
// Each weight takes its gradient from the dense filter's.
void collect_weights(const Queue& queue, int32_t dtype, const Spreading& job, const void* dense, void* flat);

}  // namespace blocksparse::cuda
