#include "cpu/common/taps.h"

#include <algorithm>
#include <string_view>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse::cpu {
namespace {

template <typename Row>
size_t hash_of(const std::vector<Row>& rows) {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)});
}

}  // namespace

AxisTaps::AxisTaps(const ImageGrid& grid, int axis)
    : row(grid.axes[axis]), positions(ceil_div(row.result_size, row.result_step)), first_tap{0} {
  for (int32_t phase = 0; phase < row.result_step; ++phase) {
    for (const Run& run : grid.runs_of(axis, phase)) {
      const int64_t position = run.first_result / row.result_step;
      if (run.count > 0) taps.push_back({run.tap, run.first_source - position * row.source_step});
    }
    first_tap.push_back(taps.size());
  }
}

ImageTaps::ImageTaps(ImageAxes image_axes) : axes(std::move(image_axes)) {
  std::array<std::vector<int32_t>, 3> with_taps;
  for (int axis = 0; axis < 3; ++axis) {
    for (size_t phase = 0; phase + 1 < axes[axis].first_tap.size(); ++phase) {
      if (axes[axis].of_phase(phase).size > 0) with_taps[axis].push_back(phase);
    }
  }
  for (int32_t z : with_taps[0]) {
    for (int32_t y : with_taps[1]) {
      for (int32_t x : with_taps[2]) ranges_.push_back(of_phase(live_phases_.emplace_back(Phase{z, y, x})));
    }
  }
  for_each_tap([&](const std::array<int32_t, 3>& tap) {
    int64_t index = 0;
    for (int axis = 0; axis < 3; ++axis) index = index * axes[axis].row.filter_size + axes[axis].taps[tap[axis]].index;
    indices_.push_back(index);
  });
}

Taps ImageTaps::taps() const {
  const int32_t count = axes[0].row.filter_size * axes[1].row.filter_size * axes[2].row.filter_size;
  const bool in_order =
      ranges_.size() == 1 && ranges_[0].count == count && std::is_sorted(indices_.begin(), indices_.end());
  return {count, table_of(indices_), table_of(ranges_), in_order};
}

TapRange ImageTaps::of_phase(const Phase& phase) const {
  TapRange range{0, 1};
  for (int axis = 0; axis < 3; ++axis) {
    const int32_t* first = &axes[axis].first_tap[phase[axis]];
    range.first = range.first * axes[axis].taps.size() + range.count * first[0];
    range.count *= first[1] - first[0];
  }
  return range;
}

int64_t ImageTaps::hash() const { return hash_of(indices_) * 31 + hash_of(ranges_); }

}  // namespace blocksparse::cpu
