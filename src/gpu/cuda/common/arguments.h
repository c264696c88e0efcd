// What the kernels are given: plain structs whose pointers lead to device memory.
#pragma once

#include <type_traits>

#include "blocksparse.h"
#include "core/tables.h"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {

constexpr int kWarpSize = 32;
constexpr int kAxes = 4;  // samples, depth, height and width

// A direction's image tables. The small ones travel with the launch.
struct Image {
  AxisRow axes[3];
  Magic by_tile_length[3], by_tile_count[3], by_result_step[3], magic_trs[3];
  const Run* runs;
  const int32_t* phases[3];
  const int32_t* tiles;
  int32_t tile_count;
  int64_t batch;
};

struct Tensor {
  void* data;
  int64_t sample_stride, channel_stride, position_stride;  // in elements
  bool channels_last;
  bool has_packets;  // every 8th channel of every position starts at a multiple of 16 bytes
};

// The forward pass or the input gradient. Block x is (tile, phase, item or row tile), and block y a group of samples.
struct Convolution {
  Image image;
  Tensor source, result, residual;  // the last has no data unless the epilogue has a residual
  bs_epilogue epilogue;
  Magic by_items, by_phases;
  int32_t first_tile;
  int64_t first_group;
};

// The filter gradient. Block y takes one split of the batch's tiles, and has split-K partial sums of its own.
struct Correlation {
  Image image;
  Tensor source, result;
  int64_t tiles_in_split, tiles_in_all;
  void* partial_sums;
  int64_t partial_count;
};

}  // namespace blocksparse::cuda
