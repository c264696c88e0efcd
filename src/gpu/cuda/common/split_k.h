// The last step of the filter gradient.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

// Adds the split-K partial sums in a fixed order. They are laid out as the filter, or, if `pairs` is given, as
// [BSR block][tap][entry], where pairs[block][entry] is the pair in the filter or -1.
void sum_splits(const Queue& queue, int32_t dtype, const Correlation& job, const int32_t* pairs, int32_t block_entries,
                void* filter_gradient);

}  // namespace blocksparse::cuda
