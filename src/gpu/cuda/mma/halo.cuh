// Gives each source position of a tile a place in shared memory, so that it is read once and every tap is a constant
// distance there.
#pragma once

#include "gpu/cuda/common/tiles.cuh"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {

// Position q of the run's phase reads source q * source_step + this.
BS_DEVICE int64_t run_offset(const Image& image, int axis, const Run& run) {
  return run.first_source - int64_t{image.by_result_step[axis].divide(run.first_result)} * image.axes[axis].source_step;
}

// Where channel 0 of a place in the halo lies in the tensor, or -1 for padding.
BS_DEVICE int64_t halo_offset(const Image& image, const Halo& halo, const Tile& tile, const PhaseTaps& taps,
                              const Tensor& source, int32_t place) {
  bool is_real = true;
  int64_t index = 0, stride = 1;
  BS_UNROLL for (int axis = 2; axis >= 0; --axis) {
    const HaloAxis& layout = halo.axes[axis];
    int32_t segment = peel(place, layout.by_extent);
    const int64_t position = int64_t{tile.first[axis]} + peel(segment, layout.by_length);
    int64_t offset = layout.first_offset + segment;
    if (layout.per_tap) {
      const Run run = segment < taps.runs[axis] ? image.runs[taps.first_run[axis] + segment] : Run{0, 0, 0, 0};
      offset = run_offset(image, axis, run);
      is_real &= run.count > 0;
    }
    const int64_t at = position * image.axes[axis].source_step + offset;
    is_real &= at >= 0 && at < image.axes[axis].source_size;
    index += is_real ? at * stride : 0;
    stride *= image.axes[axis].source_size;
  }
  if (!is_real || !tile.has_sample(image, place)) return -1;
  return (tile.first_sample + place) * source.sample_stride + index * source.position_stride;
}

// The place that a position of the tile reads, less the tap's. Lanes past the tile read the first.
BS_DEVICE int32_t place_of_position(const Image& image, const Halo& halo, int32_t lane) {
  int32_t at[3];
  peel(lane, image.by_tile_length, at);
  int32_t place = lane * halo.sample_pitch;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) place += at[axis] * halo.axes[axis].pitch;
  return lane < image.axes[0].tile_samples ? place : 0;
}

// A tap that never lands has zeros for weights, and may read any place.
BS_DEVICE int32_t place_of_tap(const Image& image, const Halo& halo, const PhaseTaps& taps, const int32_t (&ranks)[3]) {
  int32_t place = 0;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    const HaloAxis& layout = halo.axes[axis];
    const Run run = image.runs[taps.first_run[axis] + ranks[axis]];
    const uint32_t distance = run.count > 0 ? run_offset(image, axis, run) - layout.first_offset : 0;
    const uint32_t step = image.axes[axis].source_step, length = layout.by_length.divisor;
    place += (layout.per_tap ? ranks[axis] * length : distance % step * length + distance / step) * layout.pitch;
  }
  return place;
}

}  // namespace blocksparse::cuda
