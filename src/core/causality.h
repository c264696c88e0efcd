// Whether a convolution may run along time.
//
// A transform such as Winograd's mixes the rounding errors of neighbouring positions, which would let a later input
// move an earlier output. So such a convolution gets plain sums in every pass. cpu/screening/ finds those that only
// their weights make causal.
#pragma once

#include <optional>

#include "core/window.h"

namespace blocksparse {

// From the forward pass's tables. True where the taps of some axis all lie on one side of their output, and also where
// an end of an axis has no padding, since an earlier op may have padded the other.
bool may_be_causal(const ImageGrid& forward, const std::optional<Window>& window);

}  // namespace blocksparse
