// The passes that run strips on a channels-last tensor in place.
#pragma once

#include "cpu/isa.h"
#include "cpu/pass.h"
#include "cpu/strips.h"

namespace blocksparse::cpu {

std::shared_ptr<const Pass> make_in_place_pass(const bs_plan& plan, const Problem& call, const Isa& isa,
                                               std::shared_ptr<const StripTiling> strips, double cycles,
                                               int32_t threads);

}  // namespace blocksparse::cpu
