// Indirect convolution reads and writes channels-last tensors where they lie, through tables of addresses, with vectors
// along the channels. Strides, dilation and padding then cost nothing, and neither do the transposes that take up to
// half of direct convolution's time where each channel has few weights. It needs results that lie side by side.
#pragma once

#include "cpu/common/pass.h"
#include "cpu/indirect/indirection.h"
#include "cpu/indirect/tiling.h"

namespace blocksparse::cpu {

std::shared_ptr<const Pass> make_indirect_pass(const Request& request, std::shared_ptr<const IndirectTiling> tiling,
                                               const Indirection& indirection, const TaskGrid& tasks);

}  // namespace blocksparse::cpu
