#include "gpu/cuda/mma/staging.h"

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse::cuda {
namespace {

constexpr int64_t kMostPositions = 1 << 14;

struct AxisExtent {
  int64_t segments, length, first_offset;
  bool per_tap;
};

// One layout serves all phases: a window around the tile, split by the stride, or a copy of the tile for each tap.
AxisExtent axis_extent(const ImageGrid& image, int axis) {
  const AxisRow& row = image.axes[axis];
  std::vector<int64_t> offsets;
  int64_t most_taps = 1;
  for (int32_t phase = 0; phase < row.result_step; ++phase) {
    most_taps = std::max(most_taps, image.runs_of(axis, phase).size);
    for (const Run& run : image.runs_of(axis, phase)) {
      if (run.count > 0)
        offsets.push_back(run.first_source - int64_t{run.first_result / row.result_step} * row.source_step);
    }
  }
  AxisExtent window{1, row.tile_length, offsets.empty() ? 0 : *std::min_element(offsets.begin(), offsets.end()), false};
  for (int64_t offset : offsets) {
    window.segments = std::max(window.segments, (offset - window.first_offset) % row.source_step + 1);
    window.length = std::max(window.length, (offset - window.first_offset) / row.source_step + row.tile_length);
  }
  if (window.segments * window.length <= most_taps * row.tile_length) return window;
  return {most_taps, row.tile_length, 0, true};
}

}  // namespace

std::optional<Halo> make_halo(const ImageGrid& image) {
  Halo halo;
  int64_t positions = 1;
  for (int axis = 2; axis >= 0; --axis) {
    const AxisExtent extent = axis_extent(image, axis);
    if (extent.segments * extent.length * positions > kMostPositions) return std::nullopt;
    halo.axes[axis] = {make_magic(extent.segments * extent.length), make_magic(extent.length), extent.first_offset,
                       static_cast<int32_t>(positions), extent.per_tap};
    positions *= extent.segments * extent.length;
  }
  halo.sample_pitch = positions;
  halo.positions = positions * image.axes[0].tile_samples;
  return halo.positions <= kMostPositions ? std::optional(halo) : std::nullopt;
}

Staging make_staging(const Halo& halo, const ImageGrid& image, const Problem& call, const MmaShape& shape,
                     int32_t vectors, int32_t most_sources) {
  const int32_t element = element_bytes(call.dtype), row_bytes = padded_row_bytes(vectors, element);
  const int32_t source_bytes = halo.positions * row_bytes;
  const int32_t result_bytes = kTilePositions * padded_row_bytes(shape.warp_tiles * shape.warp_rows, element);
  const bool is_updat = call.pass == BS_UPDAT;
  const int32_t tiles_in_flight = is_updat ? 2 : 1;

  Staging staging{halo, vectors, row_bytes, 0, 0, 0, 0, 0};
  staging.result_offsets_at = kSourceOffsetsAt + tiles_in_flight * halo.positions * sizeof(int64_t);
  staging.tap_offsets_at = staging.result_offsets_at + tiles_in_flight * kTilePositions * sizeof(int64_t);
  staging.buffers_at = round_up(staging.tap_offsets_at + (is_updat ? 0 : image.taps()) * sizeof(int32_t), 128);
  staging.buffer_bytes = is_updat ? source_bytes + result_bytes : source_bytes;
  const int32_t buffers = is_updat || most_sources > vectors ? 2 : 1;
  staging.shared_bytes = staging.buffers_at + std::max(buffers * staging.buffer_bytes, result_bytes);
  return staging;
}

}  // namespace blocksparse::cuda
