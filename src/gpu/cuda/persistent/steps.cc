#include "gpu/cuda/persistent/steps.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"

namespace blocksparse::cuda::persistent {
namespace {

// Both halves of a step must be in shared memory at once, and so must every box between them.
constexpr int32_t kFarthestColumns = 24;

// Waits for a second half. If none comes, it is its own, with zeros for weights.
PlannedStep lone_step(const StepShape& shape, const Half& half) {
  return {shape, {half, {half.column, half.stack, {}, {}}}};
}

}  // namespace

StepList::StepList(std::shared_ptr<const BsrMatrix> bsr, const Stencil& stencil, int strip_groups, int tallest_stack,
                   bool is_masking)
    : matrix(std::move(bsr)),
      groups(strip_groups),
      strip_count(ceil_div(matrix->row_count(), groups)),
      phase_count(stencil.phases.size()),
      stacks(stencil.stacks(tallest_stack)),
      whole_stacks_(stacks.size()) {
  for (const Stack& stack : stencil.stacks(1)) stacks.push_back(stack);
  for (int32_t strip = 0; strip < strip_count; ++strip) {
    const std::vector<Half> columns = columns_of(strip);
    for (int32_t phase = 0; phase < phase_count; ++phase, starts.push_back(steps.size())) {
      std::map<int, size_t> lone;  // for each shape, the step that has only one half
      for (Half half : columns) {
        const bool is_masked = is_masking && matrix->column_masks[half.column] != 0xFF;
        const bool is_narrow = groups == 2 && !is_masked && (half.depths[0] == 0 || half.depths[1] == 0);
        const int32_t end = is_masked ? stacks.size() : whole_stacks_;
        for (half.stack = is_masked ? whole_stacks_ : 0; half.stack < end; ++half.stack) {
          if (stacks[half.stack].phase != phase) continue;
          const StepShape shape{stacks[half.stack].height, is_narrow && half.depths[0] == 0, is_narrow ? 1 : groups,
                                is_masked};
          const auto waiting = lone.find(shape.number());
          if (waiting != lone.end() && half.column - steps[waiting->second].halves[0].column <= kFarthestColumns) {
            steps[waiting->second].halves[1] = half;
            lone.erase(waiting);
          } else {
            lone[shape.number()] = steps.size();
            steps.push_back(lone_step(shape, half));
            fragment_count += shape.fragments();
          }
        }
      }
    }
  }
}

// Merges the strip's block rows.
std::vector<Half> StepList::columns_of(int32_t strip) const {
  int32_t next[kMostGroups] = {}, end[kMostGroups] = {};
  for (int32_t group = 0, row = strip * groups; group < groups && row < matrix->row_count(); ++group, ++row) {
    next[group] = matrix->row_starts[row], end[group] = matrix->row_starts[row + 1];
  }
  const auto column_at = [&](int group) { return next[group] < end[group] ? matrix->columns[next[group]] : INT32_MAX; };
  for (std::vector<Half> merged;;) {
    Half half{std::min({column_at(0), column_at(1), column_at(2), column_at(3)}), 0, {}, {}};
    if (half.column == INT32_MAX) return merged;
    for (int group = 0; group < kMostGroups; ++group) {
      half.blocks[group] = next[group];
      for (; column_at(group) == half.column && half.depths[group] < INT16_MAX; ++next[group]) ++half.depths[group];
    }
    merged.push_back(half);
  }
}

void StepList::append_fragments(const PlannedStep& step, std::vector<Fragment>& fragments) const {
  const auto& [first, second] = step.halves;
  for (int row = 0; row < step.shape.height; ++row) {
    for (int group = step.shape.first_group; group < step.shape.first_group + step.shape.groups; ++group) {
      fragments.push_back({{first.blocks[group], second.blocks[group]},
                           {int16_t(stacks[first.stack].taps[row]), int16_t(stacks[second.stack].taps[row])},
                           {first.depths[group], second.depths[group]}});
    }
  }
}

}  // namespace blocksparse::cuda::persistent
