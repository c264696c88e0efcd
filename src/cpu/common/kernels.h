// The kernels that several algorithms use, as their drivers see them: tables of plain functions over plain data.
//
// Each .cc file in a folder named kernels/ is compiled once for each instruction set, and defines `compiled` for one
// table. Kernels compute in "reals": float, or double for float64 tensors.
#pragma once

#include <cstdint>

#include "blocksparse.h"
#include "core/tables.h"

namespace blocksparse::cpu {

enum class IsaId { baseline, avx2, avx512 };  // as src/Makefile spells them

template <typename Kernels, IsaId kIsa>
const Kernels& compiled(int32_t dtype);

// A call's bs_epilogue, ready for the kernels. Only kernels/epilogue.h looks inside.
struct Epilogue {
  const void *scale, *bias;  // reals, never null, with a vector to spare behind the last channel
  float floor, ceiling;      // of a ReLU or ReLU6, and otherwise infinite
  bool has_more;             // a residual, or `activate`
  const void* residual;
  void (*activate)(const Epilogue&, void* vectors, int32_t count);  // null where the floor and the ceiling do it all
  bs_activation activation;
  double slope;
};

// Result channels that lie side by side and fill one or a few vectors. A feed is a source channel that they read.
struct VectorTile {
  int32_t first_channel, channel_count;
  int32_t feeds;
  const int32_t* feed_channels;
  int64_t first_weight;  // for one tap
  int32_t item, first_row;
  const int32_t* merged_feeds;  // as in RowTile
};

// A vector tile's weights, and the filter that they come from or go to.
struct TileWeights {
  const ChannelGrid& grid;
  const VectorTile& tile;
  Table<int32_t> tap_places;  // of each tap of the filter; negative for those that the tile leaves out
  int64_t tap_count, tap_step, feed_step, vector_step;
  float* weights;
  void* filter;
};

struct CommonKernels {
  int32_t lanes, real_bytes;
  int32_t tile_rows;  // the most that a RowTile may have

  // `reals` has room for two vectors more than twice the channels.
  Epilogue (*prepare_epilogue)(const bs_epilogue&, int64_t channels, void* reals);
  void (*add)(const void* terms, void* sums, int64_t count);
  void (*show_to_canary)(const float* values, int64_t count, float* canary);  // see Task::canary
  void (*pack_tile_weights)(const TileWeights&);                              // both null for float64
  void (*unpack_tile_weights)(const TileWeights&);
};

// Up to `tile_rows` results of a work item, each of which has registers of its own.
struct RowTile {
  int32_t item, first_row, rows;
  int32_t feeds;         // distinct source channels
  int64_t first_feed;    // in RowTiling::feed_channels
  int64_t first_weight;  // for one tap
  const int32_t* results;
  const int32_t* merged_feeds;  // the distinct feed behind each of the item's feeds, or null if none repeats
};

// A range of the live taps, which are those that land in the image for some position, in order of phase.
struct TapRange {
  int32_t first, count;
};

struct Taps {
  int32_t filter_count;
  Table<int32_t> live;     // each one's index in the filter
  Table<TapRange> phases;  // those that have any
  bool in_filter_order;    // all are live, in one phase and in the order of the filter
};

}  // namespace blocksparse::cpu
