// What cuDNN enters in the tuner's race: the plan's routes, and the *equivalents* of the whole layer, which are the
// dense convolution and the one with the most groups. Their filters have zeros outside the blocks, as a masked layer's.
#pragma once

#include <vector>

#include "core/plan.h"
#include "gpu/contender.h"

namespace blocksparse::cudnn {

// The most promising first. None where cuDNN is missing or turned off.
std::vector<gpu::Entrant> entrants(const bs_plan& plan, const Problem& call, const bs_cuda_context& context);

}  // namespace blocksparse::cudnn
