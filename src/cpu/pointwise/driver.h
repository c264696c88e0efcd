// Pointwise convolution: a channels-last layer with one tap, whose blocks may be narrow or scattered.
#pragma once

#include "cpu/common/pass.h"

namespace blocksparse::cpu {

// A group is a run of direct convolution's channel ranges, and a split is one strip.
std::shared_ptr<const Pass> make_pointwise_pass(const Request& request, const TaskGrid& tasks);

}  // namespace blocksparse::cpu
