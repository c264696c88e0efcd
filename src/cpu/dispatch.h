// The way into the CPU back end: `Pass::of` picks an algorithm for a call, within the settings of the process.
#pragma once

#include "cpu/common/isa.h"
#include "cpu/common/pass.h"

namespace blocksparse::cpu {

// Holds the process to one algorithm wherever that can run. Null restores the default.
void force_algorithm(const char* name);

// Of all threads together, for a batch that is not empty.
double estimated_cycles(const bs_plan& plan, const Problem& call);

}  // namespace blocksparse::cpu
