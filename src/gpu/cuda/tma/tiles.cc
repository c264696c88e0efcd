#include "gpu/cuda/tma/tiles.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"

namespace blocksparse::cuda::tma {
namespace {

// The copy engine's limits, from cuTensorMapEncodeTiled.
constexpr int32_t kLongestBox = 256, kLongestStep = 8;
// Leaves room in 32 bits for a tile's overhang and halo.
constexpr int64_t kFarthestPosition = 1 << 29;
constexpr int32_t kMostPhases = 64, kMostTaps = 1024, kMostColumnGroups = 8, kMostPixels = 7000;

// Calls visit(at) for each place within the extent, the last axis fastest.
template <typename Visit>
void for_each_place(const Extent& extent, Visit visit) {
  for (int32_t number = 0; number < Tile::volume(extent); ++number) {
    Extent at;
    for (int32_t axis = kAxes - 1, rest = number; axis >= 0; rest /= extent[axis--]) at[axis] = rest % extent[axis];
    visit(at);
  }
}

Stencil::Axis plain_axis(int32_t size) { return {size, size, 1, 1, 1, size, 0, {0}, {{{0, 0, 0}}}}; }

bool is_plain(const Stencil::Axis& axis) {
  return axis.filter_size == 1 && axis.result_step == 1 && axis.source_step == 1 && axis.phases[0].size() == 1 &&
         axis.segment_starts[0] == 0 && axis.result_size == axis.source_size;
}

std::optional<Stencil::Axis> axis_of(const ImageGrid& image, int index) {
  const AxisRow& row = image.axes[index];
  const int64_t positions = ceil_div(row.result_size, row.result_step);
  if (std::max(row.result_step, row.source_step) > kLongestStep ||
      std::max<int64_t>({positions * row.source_step, row.result_size, row.source_size}) > kFarthestPosition) {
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
  return axis.reach < kLongestBox ? std::optional(axis) : std::nullopt;
}

// Rows go down the image, as far apart as its taps so that these stack. A sequence is cut into rows of 16 instead.
void choose_rows(Stencil& stencil) {
  const Stencil::Axis &height = stencil.axes[2], &width = stencil.axes[3];
  stencil.row_axis = height.positions > 1 ? 2 : 3;
  if (height.positions == 1) {
    while (stencil.row_spacing < kWarpColumns && 8 * stencil.row_spacing < width.positions) stencil.row_spacing *= 2;
    return;
  }
  for (const auto& taps : height.phases) {
    if (taps.size() < 2 || taps[0].segment != taps[1].segment) continue;
    if (const int32_t spacing = taps[1].shift - taps[0].shift; spacing > 0 && 4 * spacing <= height.positions) {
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

// The lengths that cut `size` into nearly equal parts, up to `most`.
std::vector<int32_t> even_lengths(int32_t size, int32_t most) {
  std::vector<int32_t> lengths;
  for (int32_t length = 1; length <= std::min(size, most); ++length) {
    if (ceil_div(size, ceil_div(size, length)) == length) lengths.push_back(length);
  }
  return lengths;
}

bool fits_the_copy_engine(const Stencil& stencil, const Tile& tile) {
  for (int axis = 0; axis < kAxes; ++axis) {
    if (tile.box_lengths[axis] * stencil.axes[axis].source_step > kLongestBox) return false;
  }
  const Extent& box = tile.box_lengths;
  return int64_t{box[0]} * box[1] * box[2] * box[3] * tile.segment_count <= kMostPixels;
}

double count_bank_conflicts(const std::vector<Column>& columns) {
  double passes = 0;
  for (auto first = columns.begin(); first != columns.end(); first += 8) {
    int in_bank[8] = {};
    for (auto column = first; column != first + 8; ++column) {
      in_bank[column->source_pixel % 8] += column == first || column->result_pixel != Column::kNone;
    }
    passes += *std::max_element(in_bank, in_bank + 8);
  }
  return passes * 8 / columns.size();
}

}  // namespace

std::optional<Stencil> Stencil::of(const ImageGrid& image, int64_t batch) {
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
  if (Tile::volume(segment_counts) > kMostSegments) return std::nullopt;
  for_each_place(phase_counts, [&](const Extent& at) { stencil.phases.push_back(at); });
  for_each_place(segment_counts, [&](Extent at) {
    for (int axis = 0; axis < kAxes; ++axis) at[axis] = stencil.axes[axis].segment_starts[at[axis]];
    stencil.segments.push_back(at);
  });
  choose_rows(stencil);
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

Tile::Tile(const Stencil& stencil, int32_t row_count, const Extent& tile_lengths)
    : rows(row_count),
      column_groups(ceil_div(volume(tile_lengths) / rows, kWarpColumns)),
      segment_count(stencil.segments.size()),
      lengths(tile_lengths) {
  next_row[stencil.row_axis] = stencil.row_spacing;
  for (int axis = 0; axis < kAxes; ++axis) {
    box_lengths[axis] = lengths[axis] + stencil.axes[axis].reach;
    count *= ceil_div(stencil.axes[axis].positions, lengths[axis]);
  }
}

std::vector<Tile> Tile::promising(const Stencil& stencil, int32_t rows) {
  constexpr int32_t kMostColumns = kMostColumnGroups * kWarpColumns;
  constexpr size_t kKept = 2;
  const int32_t band = rows * stencil.row_spacing;
  std::vector<int32_t> options[kAxes];
  Extent counts;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int32_t unit = axis == stencil.row_axis ? band : 1;
    options[axis] = even_lengths(ceil_div(stencil.axes[axis].positions, unit), axis == 3 ? kMostColumns : 16);
    for (int32_t& length : options[axis]) length *= unit;
    counts[axis] = options[axis].size();
  }

  // Idle lanes cost products, and a halo costs copies.
  const auto waste = [](const Tile& tile) {
    return double(tile.count) *
           (tile.column_groups * kWarpColumns * tile.rows * (1 + tile.bank_conflicts) + tile.loaded_pixels());
  };
  const auto keep_best = [&](std::vector<Tile>& tiles, size_t most) {
    std::stable_sort(tiles.begin(), tiles.end(), [&](const Tile& a, const Tile& b) { return waste(a) < waste(b); });
    tiles.erase(tiles.begin() + std::min(most, tiles.size()), tiles.end());
  };
  std::map<int32_t, std::vector<Tile>> by_groups;
  for_each_place(counts, [&](const Extent& at) {
    const Extent lengths{options[0][at[0]], options[1][at[1]], options[2][at[2]], options[3][at[3]]};
    if (volume(lengths) > kMostColumns * rows) return;
    const Tile tile(stencil, rows, lengths);
    if (fits_the_copy_engine(stencil, tile)) by_groups[tile.column_groups].push_back(tile);
  });

  std::vector<Tile> best;
  for (auto& [groups, tiles] : by_groups) {
    keep_best(tiles, 4 * kKept);
    for (Tile& tile : tiles) {
      tile.bank_conflicts = count_bank_conflicts(tile.columns(stencil));
      Tile wider = tile;  // a spare pixel in each line moves the next one to other banks
      ++wider.box_lengths[3];
      if (!fits_the_copy_engine(stencil, wider)) continue;
      wider.bank_conflicts = count_bank_conflicts(wider.columns(stencil));
      if (waste(wider) < waste(tile)) tile = wider;
    }
    keep_best(tiles, kKept);
    best.insert(best.end(), tiles.begin(), tiles.end());
  }
  return best;
}

std::vector<Column> Tile::columns(const Stencil& stencil) const {
  std::vector<Column> real;
  Extent extent = lengths;
  extent[stencil.row_axis] /= rows;
  for_each_place(extent, [&](Extent at) {
    int32_t& row = at[stencil.row_axis];
    row += row / stencil.row_spacing * stencil.row_spacing * (rows - 1);
    real.push_back({uint16_t(index_in(box_lengths, at)),
                    uint16_t(index_in(lengths, at)),
                    {uint8_t(at[0]), uint8_t(at[1]), uint8_t(at[2]), uint8_t(at[3])}});
  });
  std::stable_sort(real.begin(), real.end(), [](auto a, auto b) { return a.source_pixel % 8 < b.source_pixel % 8; });

  // Dealt like cards, so that columns in the same banks go to different eights. A spare lane repeats its eight's first.
  const size_t eights = 2 * column_groups;
  std::vector<Column> dealt(8 * eights);
  for (size_t card = 0; card < dealt.size(); ++card) {
    dealt[card % eights * 8 + card / eights] =
        card < real.size() ? real[card] : Column{real[card % eights % real.size()].source_pixel, Column::kNone, {}};
  }
  return dealt;
}

int32_t Tile::pixel_of(const Stack& stack) const {
  return stack.segment * padded(volume(box_lengths)) + index_in(box_lengths, stack.shift);
}

Units Tile::units(const Stencil& stencil, int32_t panels) const {
  Units units{int32_t(count * panels), make_magic(panels), {}, {}, {}};
  for (int axis = 0; axis < kAxes; ++axis) {
    units.by_tile_count[axis] = make_magic(ceil_div(stencil.axes[axis].positions, lengths[axis]));
    units.tile_lengths[axis] = lengths[axis];
    units.source_steps[axis] = stencil.axes[axis].source_step;
  }
  return units;
}

Segments Tile::segments(const Stencil& stencil, int32_t pixel_bytes) const {
  Segments segments{segment_count, padded(volume(box_lengths)) * pixel_bytes, {}};
  for (int32_t index = 0; index < segment_count; ++index) {
    std::copy_n(stencil.segments[index].begin(), kAxes, segments.shifts[index]);
  }
  return segments;
}

Boxes Tile::source_boxes(const Stencil& stencil, int32_t channels, int32_t box_channels) const {
  Boxes boxes{channels, box_channels, {}, {}, {}};
  for (int axis = 0; axis < kAxes; ++axis) {
    boxes.sizes[axis] = stencil.axes[axis].source_size;
    boxes.lengths[axis] = box_lengths[axis];
    boxes.steps[axis] = stencil.axes[axis].source_step;
  }
  return boxes;
}

std::string Tile::explain() const {
  return join("tiles of ", lengths[0], "x", lengths[1], "x", lengths[2], "x", lengths[3], " in ", rows, " rows");
}

}  // namespace blocksparse::cuda::tma
