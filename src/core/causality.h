// Which axes of a convolution may carry time.
//
// A transform such as Winograd's mixes the rounding errors of neighbouring positions. Along an axis of time that would
// let a later input move an earlier output, so no pass of any back end uses one there.
#pragma once

#include "core/tables.h"

namespace blocksparse {

// From the forward pass's tables. True where the taps all lie on one side of their output. In one dimension it is also
// true where an end of the sequence has no padding, since an earlier op may have padded the start.
bool may_be_causal(const ImageGrid& forward, int axis);

inline bool has_causal_axis(const ImageGrid& forward) {
  return may_be_causal(forward, 0) || may_be_causal(forward, 1) || may_be_causal(forward, 2);
}

}  // namespace blocksparse
