// The image tables for a size that is known only at run time. lut/image_tables.py is the original and explains the
// steps; a test holds the two identical, byte for byte.
#include <array>
#include <numeric>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse {
namespace {

constexpr int64_t kFoldedImagePositions = 4096, kFoldedSamples = 8;

using Triple = std::array<int64_t, 3>;

struct AxisRuns {
  AxisRow row;
  std::vector<Run> runs;

  AxisRuns reversed() const {
    AxisRuns other = *this;
    std::swap(other.row.result_size, other.row.source_size);
    std::swap(other.row.result_step, other.row.source_step);
    for (Run& run : other.runs) std::swap(run.first_result, run.first_source);
    return other;
  }

  int64_t reach() const {
    int64_t low = kMaxIndex, high = -kMaxIndex;
    for (const Run& run : runs) {
      if (run.count == 0) continue;
      const int64_t shift = run.first_source / row.source_step - run.first_result / row.result_step;
      low = std::min(low, shift);
      high = std::max(high, shift);
    }
    return std::max<int64_t>(high - low, 0);
  }
};

void check_axes(const AxisGeometry axes[3], int64_t pairs) {
  int64_t inputs = 1, outputs = 1, taps = 1;
  for (const AxisGeometry& axis : Table<AxisGeometry>{axes, 3}) {
    require_range("an input size", axis.input_size, 1, kMaxIndex);
    require_range("an output size", axis.output_size, 1, kMaxIndex);
    require_range("a filter size", axis.filter_size, 1, kMaxTaps);
    require_range("a stride", axis.stride, 1, kMaxIndex);
    require_range("a dilation", axis.dilation, 1, kMaxIndex);
    require_range("a padding", axis.pad_before, -kMaxIndex, kMaxIndex);
    require_range("the input's positions", inputs *= axis.input_size, 1, kMaxImagePositions);
    require_range("the output's positions", outputs *= axis.output_size, 1, kMaxImagePositions);
    require_range("the filter's taps", taps *= axis.filter_size, 1, kMaxTaps);
  }
  require_range("the number of weights", pairs * taps, 1, kMaxWeights);
}

AxisRuns forward_runs(const AxisGeometry& axis) {
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  AxisRuns forward{{narrow(axis.output_size), narrow(axis.input_size), narrow(axis.filter_size), 1,
                    narrow(std::min(axis.stride, axis.input_size)), 0, 0},
                   {}};
  for (int32_t tap = 0; tap < axis.filter_size; ++tap) {
    const int64_t shift = tap * axis.dilation - axis.pad_before;
    const int64_t first = std::max<int64_t>(ceil_div(-shift, axis.stride), 0);
    const int64_t last = std::min(floor_div(axis.input_size - 1 - shift, axis.stride), axis.output_size - 1);
    forward.runs.push_back(
        last < first ? Run{tap, 0, 0, 0}
                     : Run{tap, narrow(first), narrow(first * axis.stride + shift), narrow(last - first + 1)});
  }
  return forward;
}

std::pair<Triple, int64_t> tile_shape(const Triple& lengths, const Triple& reaches) {
  const int64_t most_samples = lengths[0] * lengths[1] * lengths[2] <= kFoldedImagePositions ? kFoldedSamples : 1;
  std::pair<Triple, int64_t> best;
  int64_t best_cost = INT64_MAX;
  for (int64_t d = 1; d <= lengths[0] && d <= kTilePositions; ++d) {
    for (int64_t h = 1; h <= lengths[1] && d * h <= kTilePositions; ++h) {
      for (int64_t w = 1; w <= lengths[2] && d * h * w <= kTilePositions; ++w) {
        const Triple shape{d, h, w};
        int64_t tiles = 1, footprint = 1;
        for (int axis = 0; axis < 3; ++axis) {
          tiles *= ceil_div(lengths[axis], shape[axis]);
          footprint *= shape[axis] + std::min(reaches[axis], 3 * shape[axis]);
        }
        const int64_t samples = std::min(kTilePositions / (d * h * w), tiles == 1 ? kTilePositions : most_samples);
        const int64_t cost = tiles * (2 * kTilePositions + samples * footprint) * (63 + samples) / samples;
        if (cost < best_cost) {
          best_cost = cost;
          best = {shape, samples};
        }
      }
    }
  }
  return best;
}

// Appends the tiles of the cube at `corner` in z-order.
void walk_z_order(const Triple& counts, const Triple& corner, int64_t side, std::vector<int32_t>& tiles) {
  if (corner[0] >= counts[0] || corner[1] >= counts[1] || corner[2] >= counts[2]) return;
  if (side == 1) return tiles.push_back((corner[0] * counts[1] + corner[1]) * counts[2] + corner[2]);
  const int64_t half = side / 2;
  for (int eighth = 0; eighth < 8; ++eighth) {
    const Triple next{corner[0] + (eighth >> 2) * half, corner[1] + (eighth >> 1 & 1) * half,
                      corner[2] + (eighth & 1) * half};
    walk_z_order(counts, next, half, tiles);
  }
}

void add_direction(DirectoryWriter& writer, int base, std::array<AxisRuns, 3> axes) {
  Triple lengths, reaches, counts;
  for (int axis = 0; axis < 3; ++axis) {
    lengths[axis] = ceil_div(axes[axis].row.result_size, axes[axis].row.result_step);
    reaches[axis] = axes[axis].reach();
  }
  const auto [tile, samples] = tile_shape(lengths, reaches);

  std::vector<AxisRow> rows;
  std::vector<Run> runs;
  std::vector<int32_t> phases{0}, tiles;
  std::vector<Magic> magic(kImageDivisors);
  for (int axis = 0; axis < 3; ++axis) {
    auto& [row, axis_runs] = axes[axis];
    row.tile_length = tile[axis];
    row.tile_samples = samples;
    rows.push_back(row);

    const auto phase = [step = row.result_step](const Run& run) { return run.first_result % step; };
    std::stable_sort(axis_runs.begin(), axis_runs.end(),
                     [&](const Run& a, const Run& b) { return phase(a) < phase(b); });
    runs.insert(runs.end(), axis_runs.begin(), axis_runs.end());
    const size_t first_phase = phases.size();
    phases.resize(first_phase + row.result_step);
    for (const Run& run : axis_runs) ++phases[first_phase + phase(run)];

    counts[axis] = ceil_div(lengths[axis], tile[axis]);
    magic[kByTileLength + axis] = make_magic(tile[axis]);
    magic[kByTileCount + axis] = make_magic(counts[axis]);
    magic[kByResultStep + axis] = make_magic(row.result_step);
  }
  std::partial_sum(phases.begin(), phases.end(), phases.begin());
  walk_z_order(counts, {0, 0, 0}, int64_t{1} << bit_length(std::max({counts[0], counts[1], counts[2]}) - 1), tiles);

  writer.add(base + kAxes, rows);
  writer.add(base + kRuns, runs);
  writer.add(base + kPhases, phases);
  writer.add(base + kTiles, tiles);
  writer.add(base + kMagic, magic);
}

}  // namespace

std::string derive_image_tables(const AxisGeometry axes[3], int64_t pairs) {
  check_axes(axes, pairs);
  const std::array<AxisRuns, 3> forward{forward_runs(axes[0]), forward_runs(axes[1]), forward_runs(axes[2])};
  const int64_t width = axes[2].filter_size, plane = axes[1].filter_size * width;
  DirectoryWriter writer;
  writer.add(kMagicTrs, std::vector{make_magic(axes[0].filter_size * plane), make_magic(plane), make_magic(width)});
  add_direction(writer, kMpqBase, forward);
  add_direction(writer, kDhwBase, {forward[0].reversed(), forward[1].reversed(), forward[2].reversed()});
  return writer.bytes();
}

}  // namespace blocksparse
