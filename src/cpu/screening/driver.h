// Computes again, as plain sums, the few results that the screening has picked out.
#pragma once

#include "core/backend.h"
#include "cpu/screening/screening.h"

namespace blocksparse::cpu {

// The residual must not be the result. Scratch comes from the back end.
void redo_results(const bs_plan& plan, const Problem& problem, const Tensors& tensors,
                  const std::vector<ResultRow>& results, const bs_threads& threads, const Backend& backend);

}  // namespace blocksparse::cpu
