// The inner loops, as the code that tiles and threads sees them: plain functions over plain data. kernels/kernels.cc
// is compiled once for each instruction set and fills in one table for each dtype.
//
// Vectors run along positions. A source channel is packed into a plane of "reals" (float, or double for float64) in
// which every filter tap is one constant offset, so any list of channels costs the same.
#pragma once

#include <cstdint>

#include "core/tables.h"

namespace blocksparse::cpu {

// Up to `lanes` neighbouring channels, of which those in `mask` are wanted.
struct ChannelWindow {
  int32_t first_channel;
  uint32_t mask;
};

// Up to `lanes` slots of a plane whose elements lie evenly spaced in a channels-first tensor.
struct Piece {
  int64_t offset;
  int32_t slot, count;
};

// Where in a tensor each slot of a plane lies.
struct SlotMap {
  const int64_t* offsets;  // of channel 0, for whole vectors of slots; negative for padding
  int32_t vectors;
  // The same for channels first, as pieces in ascending order:
  const Piece* pieces;
  int32_t piece_count;
  int64_t step, channel_stride;
};

// Copies the windows' channels into consecutive planes, with zeros for padding.
struct Pack {
  const void* tensor;
  SlotMap slots;
  Table<ChannelWindow> windows;
  void* planes;
  int64_t plane_size;
};

// Copies planes into consecutive channels, with bias and activation.
struct Unpack {
  void* tensor;
  SlotMap slots;
  int32_t first_channel, channel_count;
  const void* planes;
  int64_t plane_size;
  const void* bias;
  bool relu;
};

// The results of a work item that fit the registers together. Its weights are packed as [phase][feed][tap][row].
struct Tile {
  int32_t item, first_row, rows;
  int32_t feeds;         // distinct source channels
  int64_t first_feed;    // of the item, over all items
  int64_t first_weight;  // for one tap, over all tiles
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

// For some vectors of positions, multiplies sources by weights into results, or results by sources into weights.
struct Product {
  Table<Tile> tiles;
  int32_t live_taps;
  TapRange taps;
  int32_t vectors;
  const void* sources;
  const int32_t* offsets;  // into the sources, as [item][phase][feed][tap]
  void* weights;
  void* results;  // one plane for each channel from first_channel on
  int64_t result_plane_size;
  int32_t first_channel;
  bool add;  // to the weights that are there
};

struct Kernels {
  int32_t lanes, real_bytes;
  int32_t tile_rows;
  int32_t multiply_vectors;  // the most that `multiply` takes

  void (*pack[2])(const Pack&);  // by bs_layout
  void (*unpack[2])(const Unpack&);
  void (*pack_weights)(const ChannelGrid&, const Tile&, const Taps&, const void* filter, void* weights);
  void (*unpack_weights)(const ChannelGrid&, const Tile&, const UpdatItem&, const Taps&, const void* weights,
                         void* filter);
  void (*multiply)(const Product&);
  void (*correlate)(const Product&);
  void (*add)(const void* terms, void* sums, int64_t count);
};

// Indexed by bs_dtype.
extern const Kernels kernels_baseline[4], kernels_avx2[4], kernels_avx512[4];

}  // namespace blocksparse::cpu
