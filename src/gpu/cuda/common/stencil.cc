#include "gpu/cuda/common/stencil.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace blocksparse::cuda {
namespace {

// Leaves room in 32 bits for a tile's overhang and halo.
constexpr int64_t kFarthestPosition = 1 << 29;
constexpr int32_t kMostPhases = 64, kMostTaps = 1024;

Stencil::Axis plain_axis(int32_t size) { return {size, size, 1, 1, 1, size, 0, {0}, {{{0, 0, 0}}}}; }

bool is_plain(const Stencil::Axis& axis) {
  return axis.filter_size == 1 && axis.result_step == 1 && axis.source_step == 1 && axis.phases[0].size() == 1 &&
         axis.segment_starts[0] == 0 && axis.result_size == axis.source_size;
}

std::optional<Stencil::Axis> axis_of(const ImageGrid& image, int index) {
  const AxisRow& row = image.axes[index];
  const int64_t positions = ceil_div(row.result_size, row.result_step);
  if (std::max<int64_t>({positions * row.source_step, row.result_size, row.source_size}) > kFarthestPosition) {
    return std::nullopt;
  }
  const auto for_each_live_tap = [&](auto visit) {
    for (int32_t phase = 0; phase < row.result_step; ++phase) {
      for (const Run& run : image.runs_of(index, phase)) {
        if (run.count > 0)
          visit(phase, run.tap, run.first_source - run.first_result / row.result_step * row.source_step);
      }
    }
  };
  int32_t least = INT32_MAX;
  for_each_live_tap([&](int32_t, int32_t, int32_t offset) { least = std::min(least, offset); });
  if (least == INT32_MAX) return std::nullopt;

  Stencil::Axis axis{row.result_size,
                     row.source_size,
                     row.result_step,
                     row.source_step,
                     row.filter_size,
                     int32_t(positions),
                     0,
                     {},
                     {}};
  axis.segment_starts = {least};
  axis.phases.resize(row.result_step);
  for_each_live_tap([&](int32_t phase, int32_t tap, int32_t offset) {
    const int32_t start = least + (offset - least) % row.source_step, shift = (offset - least) / row.source_step;
    std::vector<int32_t>& starts = axis.segment_starts;
    const int32_t segment = std::find(starts.begin(), starts.end(), start) - starts.begin();
    if (size_t(segment) == starts.size()) starts.push_back(start);
    axis.phases[phase].push_back({tap, segment, shift});
    axis.reach = std::max(axis.reach, shift);
  });
  for (auto& taps : axis.phases) {
    std::sort(taps.begin(), taps.end(),
              [](auto a, auto b) { return std::tie(a.segment, a.shift) < std::tie(b.segment, b.shift); });
  }
  return axis;
}

// Rows go down the image, as far apart as its taps so that these stack.
void choose_rows(Stencil& stencil, int32_t sequence_width) {
  stencil.row_axis = stencil.axes[2].positions > 1 ? 2 : 3;
  const Stencil::Axis& axis = stencil.axes[stencil.row_axis];
  if (stencil.row_axis == 3 && sequence_width > 1) {
    while (stencil.row_spacing < sequence_width && 8 * stencil.row_spacing < axis.positions) stencil.row_spacing *= 2;
    return;
  }
  for (const auto& taps : axis.phases) {
    if (taps.size() < 2 || taps[0].segment != taps[1].segment) continue;
    if (const int32_t spacing = taps[1].shift - taps[0].shift; spacing > 0 && spacing <= axis.positions / 4) {
      stencil.row_spacing = spacing;
    }
  }
}

// Cuts each chain of taps that lie `spacing` apart into nearly equal stacks.
std::vector<std::vector<Stencil::Tap>> stack_up(const std::vector<Stencil::Tap>& taps, int32_t spacing,
                                                int32_t tallest) {
  std::vector<std::vector<Stencil::Tap>> stacks;
  for (auto first = taps.begin(), end = first; first != taps.end();) {
    for (++end; end != taps.end() && end->segment == first->segment && end->shift == end[-1].shift + spacing;) ++end;
    for (int64_t parts = ceil_div(end - first, tallest); parts > 0; --parts) {
      first += stacks.emplace_back(first, first + ceil_div(end - first, parts)).size();
    }
  }
  return stacks;
}

}  // namespace

std::optional<Stencil> Stencil::of(const ImageGrid& image, int64_t batch, int32_t sequence_width) {
  if (batch > kFarthestPosition || image.taps() > kMostTaps || image.phase_count() > kMostPhases) return std::nullopt;
  Stencil stencil;
  stencil.axes[0] = plain_axis(batch);
  for (int axis = 1; axis < kAxes; ++axis) {
    const std::optional<Axis> found = axis_of(image, axis - 1);
    if (!found) return std::nullopt;
    stencil.axes[axis] = *found;
  }
  // A pointwise layer sees no image, only positions.
  if (std::all_of(stencil.axes.begin(), stencil.axes.end(), is_plain) &&
      image.result_positions() <= kFarthestPosition / batch) {
    stencil.axes = {plain_axis(1), plain_axis(1), plain_axis(1), plain_axis(batch * image.result_positions())};
  }

  Extent phase_counts, segment_counts;
  for (int index = 0; index < kAxes; ++index) {
    const Axis& axis = stencil.axes[index];
    phase_counts[index] = axis.result_step, segment_counts[index] = axis.segment_starts.size();
    int64_t live_taps = 0;
    for (const auto& taps : axis.phases) live_taps += taps.size();
    stencil.has_dead_taps |= live_taps < axis.filter_size;
  }
  for_each_place(phase_counts, [&](const Extent& at) { stencil.phases.push_back(at); });
  for_each_place(segment_counts, [&](Extent at) {
    for (int axis = 0; axis < kAxes; ++axis) at[axis] = stencil.axes[axis].segment_starts[at[axis]];
    stencil.segments.push_back(at);
  });
  choose_rows(stencil, sequence_width);
  return stencil;
}

std::vector<Stack> Stencil::stacks(int32_t tallest) const {
  std::vector<Stack> all;
  for (size_t phase = 0; phase < phases.size(); ++phase) {
    std::vector<std::vector<Tap>> along[kAxes];
    Extent counts;
    for (int axis = 0; axis < kAxes; ++axis) {
      along[axis] = stack_up(axes[axis].phases[phases[phase][axis]], row_spacing, axis == row_axis ? tallest : 1);
      counts[axis] = along[axis].size();
    }
    for_each_place(counts, [&](const Extent& at) {
      Stack stack{int32_t(phase), int32_t(along[row_axis][at[row_axis]].size()), {}, 0, {}};
      for (int axis = 0; axis < kAxes; ++axis) {
        const std::vector<Tap>& taps = along[axis][at[axis]];
        stack.segment = stack.segment * axes[axis].segment_starts.size() + taps[0].segment;
        stack.shift[axis] = taps[0].shift;
        for (int32_t row = 0; row < stack.height; ++row) {
          stack.taps[row] = stack.taps[row] * axes[axis].filter_size + taps[axis == row_axis ? row : 0].index;
        }
      }
      all.push_back(stack);
    });
  }
  return all;
}

}  // namespace blocksparse::cuda
