// Looks at a call's values for what a transform would spoil, though the geometry allows one.
//
// A result's *filter* is all the weights that feed it. A transform spreads rounding errors of either sign over a patch
// of positions. That harms a filter of one sign, such as a blur, whose results must keep the sign of their sources, and
// a masked one, as in PixelCNN, whose results must not see what lies under its zeros.
#pragma once

#include <vector>

#include "core/plan.h"

namespace blocksparse::cpu {

// A result channel, as a row of an item.
struct ResultRow {
  int32_t item, row;
};

struct Screening {
  bool needs_plain_sums = false;  // for the whole call
  // Or else the results that need them. A short filter may have one sign by chance, which should not slow the others.
  std::vector<ResultRow> plain_results;
};

// `operand` is the filter, or for BS_UPDAT the output gradient, in any dtype but float64. Ordinary values are told by
// one pair's weights for each channel, so the cost does not grow with the filter.
Screening screen(const bs_plan& plan, const Problem& problem, const void* operand);

}  // namespace blocksparse::cpu
