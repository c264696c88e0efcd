// Finds a block's place in the image from the planner's tile list, runs and magic constants.
#pragma once

#include "gpu/cuda/common/arguments.h"
#include "gpu/cuda/common/elements.cuh"

namespace blocksparse::cuda {

// Peels three digits, the last axis first.
BS_DEVICE void peel(int32_t& n, const Magic (&by)[3], int32_t (&digits)[3]) {
  BS_UNROLL for (int axis = 2; axis >= 0; --axis) digits[axis] = peel(n, by[axis]);
}

// The runs of one phase.
struct PhaseTaps {
  BS_DEVICE PhaseTaps(const Image& image, const int32_t (&phase)[3]) : count(1), before(0) {
    BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
      first_run[axis] = image.phases[axis][phase[axis]];
      runs[axis] = image.phases[axis][phase[axis] + 1] - first_run[axis];
      before = before * image.axes[axis].filter_size + count * (first_run[axis] - image.phases[axis][0]);
      count *= runs[axis];
    }
  }

  // Which of the phase's runs a tap has along each axis.
  BS_DEVICE void split(int32_t tap, int32_t (&ranks)[3]) const {
    const uint32_t row = static_cast<uint32_t>(tap) / runs[2];
    ranks[2] = tap - row * runs[2];
    ranks[0] = row / runs[1];
    ranks[1] = row - ranks[0] * runs[1];
  }

  int32_t first_run[3], runs[3];
  int32_t count, before;  // taps in this phase and in the earlier ones
};

// Which of all its runs a tap has along each axis.
BS_DEVICE void split_tap(const Image& image, int32_t tap, int32_t (&ranks)[3]) {
  ranks[0] = image.magic_trs[1].divide(tap);
  ranks[1] = tap - ranks[0] * image.magic_trs[1].divisor;
  ranks[2] = peel(ranks[1], image.magic_trs[2]);
}

// The index in the filter of the tap with these runs, and whether it ever lands in the image.
struct FilterTap {
  BS_DEVICE FilterTap(const Image& image, const int32_t (&ranks)[3]) : index(0), is_live(true) {
    BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const Run run = image.runs[image.phases[axis][0] + ranks[axis]];
      index = index * image.axes[axis].filter_size + run.tap;
      is_live &= run.count > 0;
    }
  }

  int32_t index;
  bool is_live;
};

// A position of a tile, counted within its phase.
struct Position {
  int32_t at[3];
  int32_t sample;  // within the tile; -1 for a lane with no position
};

struct Tile {
  BS_DEVICE Tile(const Image& image, int32_t row, int32_t phase_number, int64_t group)
      : first_sample(group * image.axes[0].tile_samples) {
    int32_t tile = image.tiles[row];
    peel(tile, image.by_tile_count, first);
    BS_UNROLL for (int axis = 0; axis < 3; ++axis) first[axis] *= image.axes[axis].tile_length;
    peel(phase_number, image.by_result_step, phase);
  }

  BS_DEVICE bool has_sample(const Image& image, int32_t sample) const {
    return sample < image.axes[0].tile_samples && first_sample + sample < image.batch;
  }

  BS_DEVICE Position position(const Image& image, int32_t lane) const {
    Position position;
    peel(lane, image.by_tile_length, position.at);
    bool is_real = has_sample(image, lane);
    BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const int64_t at = int64_t{first[axis]} + position.at[axis];
      is_real &= at * image.axes[axis].result_step + phase[axis] < image.axes[axis].result_size;
      position.at[axis] = is_real ? at : 0;
    }
    position.sample = is_real ? lane : -1;
    return position;
  }

  // Of channel 0, or -1.
  BS_DEVICE int64_t result_offset(const Image& image, const Tensor& tensor, const Position& position) const {
    if (position.sample < 0) return -1;
    int64_t index = 0;
    BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const AxisRow& row = image.axes[axis];
      index = index * row.result_size + (position.at[axis] * row.result_step + phase[axis]);
    }
    return (first_sample + position.sample) * tensor.sample_stride + index * tensor.position_stride;
  }

  int32_t first[3], phase[3];
  int64_t first_sample;
};

// The tile of a block of the forward pass or the input gradient. `item` gets the block's item or row tile.
BS_DEVICE Tile block_tile(const Convolution& job, int32_t& item) {
  int32_t rest = blockIdx.x;
  item = peel(rest, job.by_items);
  const int32_t phase = peel(rest, job.by_phases);
  return Tile(job.image, job.first_tile + rest, phase, job.first_group + blockIdx.y);
}

// The tiles of one split of the filter gradient, in order.
class SplitTiles {
 public:
  BS_DEVICE explicit SplitTiles(const Correlation& job) {
    const int64_t first = blockIdx.y * job.tiles_in_split, left = job.tiles_in_all - first;
    count = left < job.tiles_in_split ? left : job.tiles_in_split;
    group_ = first / job.image.tile_count;
    row_ = first - group_ * job.image.tile_count;
  }

  BS_DEVICE Tile next(const Image& image) {
    const Tile tile(image, row_, 0, group_);
    if (++row_ == image.tile_count) row_ = 0, ++group_;
    return tile;
  }

  int64_t count;

 private:
  int64_t group_;
  int32_t row_;
};

BS_DEVICE int32_t tile_positions(const Image& image) {
  return image.axes[0].tile_samples * image.axes[0].tile_length * image.axes[1].tile_length * image.axes[2].tile_length;
}

}  // namespace blocksparse::cuda
