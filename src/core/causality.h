// Whether a convolution may run along time.
//
// A transform such as Winograd's mixes the rounding errors of neighbouring positions, which would let a later input
// move an earlier output. So such a convolution gets plain sums, in every pass and on every back end.
#pragma once

#include "core/tables.h"

namespace blocksparse {

// From the forward pass's tables. True where the taps of some axis all lie on one side of their output. In one
// dimension it is also true where an end of the sequence has no padding, since an earlier op may have padded the start.
bool may_be_causal(const ImageGrid& forward);

}  // namespace blocksparse
