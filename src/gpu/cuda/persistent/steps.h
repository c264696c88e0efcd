// The channels' side of a program: the BSR matrix at each stack, paired up into steps. arguments.h has the terms.
#pragma once

#include "core/bsr.h"
#include "gpu/cuda/common/stencil.h"
#include "gpu/cuda/persistent/arguments.h"

namespace blocksparse::cuda::persistent {

constexpr int kMostGroups = 4;

struct Half {
  int32_t column, stack;
  int32_t blocks[kMostGroups];  // for each of the strip's groups of 8 results
  int16_t depths[kMostGroups];  // as in Fragment
};

struct PlannedStep {
  StepShape shape;
  Half halves[2];  // the second's column is never before the first's
};

struct StepList {
  // With `is_masking`, a column that has unconnected channels gets masked steps.
  StepList(std::shared_ptr<const BsrMatrix> bsr, const Stencil& stencil, int strip_groups, int tallest_stack,
           bool is_masking);

  // In the order of their first columns.
  Table<PlannedStep> of(int32_t strip, int32_t phase) const {
    const int32_t* start = &starts[strip * phase_count + phase];
    return table_of(steps).slice(start[0], start[1] - start[0]);
  }
  void append_fragments(const PlannedStep& step, std::vector<Fragment>& fragments) const;

  const std::shared_ptr<const BsrMatrix> matrix;
  const int32_t groups, strip_count, phase_count;
  std::vector<Stack> stacks;
  std::vector<PlannedStep> steps;
  std::vector<int32_t> starts{0};
  int64_t fragment_count = 0;

 private:
  std::vector<Half> columns_of(int32_t strip) const;

  size_t whole_stacks_;  // those that follow have one tap each, for masked steps
};

}  // namespace blocksparse::cuda::persistent
