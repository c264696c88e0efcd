// A call's image tables as offsets, for the kernels that walk down columns of an image. Taps that lie one row apart
// form a *stack*: a loaded row of sources then serves as many rows of results as the stack is high.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/plan.h"
#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

using Extent = std::array<int32_t, kAxes>;

inline int32_t volume_of(const Extent& extent) { return extent[0] * extent[1] * extent[2] * extent[3]; }

// Calls visit(at) for each place within the extent, the last axis fastest.
template <typename Visit>
void for_each_place(const Extent& extent, Visit visit) {
  Extent at{};
  for (at[0] = 0; at[0] < extent[0]; ++at[0]) {
    for (at[1] = 0; at[1] < extent[1]; ++at[1]) {
      for (at[2] = 0; at[2] < extent[2]; ++at[2]) {
        for (at[3] = 0; at[3] < extent[3]; ++at[3]) visit(at);
      }
    }
  }
}

struct Stack {
  static constexpr int kTallest = 5;

  int32_t phase;  // in Stencil::phases
  int32_t height, taps[kTallest];
  int32_t segment;  // in Stencil::segments
  Extent shift;     // of its first tap
};

// The strides split the source into *segments*, within which neighbouring positions read neighbouring sources. Along an
// axis, position p of a phase reads source segment_start + (p + shift) * source_step.
struct Stencil {
  // Nothing for sizes past 2^29, or more than 1,024 taps or 64 phases. A sequence has no rows of its own, so it is cut
  // into rows of up to `sequence_width` positions; with a width of 1, its taps stack.
  static std::optional<Stencil> of(const ImageGrid& image, int64_t batch, int32_t sequence_width);

  std::vector<Stack> stacks(int32_t tallest) const;

  struct Tap {
    int32_t index, segment, shift;
  };
  struct Axis {
    int32_t result_size, source_size, result_step, source_step, filter_size;
    int32_t positions;                     // in a phase
    int32_t reach;                         // the largest shift
    std::vector<int32_t> segment_starts;   // the least first
    std::vector<std::vector<Tap>> phases;  // the taps that ever land in the image
  };

  std::array<Axis, kAxes> axes;
  std::vector<Extent> phases, segments;  // the segments' starts
  bool has_dead_taps = false;
  int32_t row_axis = 0, row_spacing = 1;  // a column's rows lie this many positions apart
};

}  // namespace blocksparse::cuda
