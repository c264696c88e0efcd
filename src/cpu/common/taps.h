// Where each filter tap reads, derived from the plan's runs once for all algorithms.
//
// The input gradient of a strided layer falls into phases: the results with the same remainder of the stride, which use
// the same taps. Positions are counted within a phase, so a stride leaves no holes. The other passes have one phase.
#pragma once

#include <array>
#include <vector>

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// The taps of one axis that land in the image, in order of phase. Position q reads source q * source_step + offset.
struct AxisTaps {
  AxisTaps(const ImageGrid& grid, int axis);

  struct Tap {
    int32_t index;
    int64_t offset;
  };
  Table<Tap> of_phase(int32_t phase) const {
    return {taps.data() + first_tap[phase], first_tap[phase + 1] - first_tap[phase]};
  }

  AxisRow row;
  int64_t positions;  // in the longest phase
  std::vector<Tap> taps;
  std::vector<int32_t> first_tap;  // of each phase, and then the end
};

using ImageAxes = std::array<AxisTaps, 3>;
using Phase = std::array<int32_t, 3>;

// The live taps of all axes together, in the order in which kernels step through them.
class ImageTaps {
 public:
  explicit ImageTaps(const ImageGrid& grid) : ImageTaps(ImageAxes{{{grid, 0}, {grid, 1}, {grid, 2}}}) {}
  explicit ImageTaps(ImageAxes image_axes);

  Taps taps() const;
  TapRange of_phase(const Phase& phase) const;
  int64_t hash() const;  // of `taps()`

  // Calls visit(tap) for each live tap in order, with its place in each axis's `taps`.
  template <typename Visit>
  void for_each_tap(Visit visit) const {
    for (const Phase& phase : live_phases_) {
      const auto first = [&](int axis) { return axes[axis].first_tap[phase[axis]]; };
      const auto end = [&](int axis) { return axes[axis].first_tap[phase[axis] + 1]; };
      std::array<int32_t, 3> tap;
      for (tap[0] = first(0); tap[0] < end(0); ++tap[0]) {
        for (tap[1] = first(1); tap[1] < end(1); ++tap[1]) {
          for (tap[2] = first(2); tap[2] < end(2); ++tap[2]) visit(tap);
        }
      }
    }
  }

  const ImageAxes axes;

 private:
  std::vector<Phase> live_phases_;
  std::vector<TapRange> ranges_;  // of the live phases
  std::vector<int32_t> indices_;  // in the filter
};

}  // namespace blocksparse::cpu
