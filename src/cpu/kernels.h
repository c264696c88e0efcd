// The inner loops, as the code that tiles and threads sees them: plain functions over plain data. kernels/kernels.cc
// is compiled once for each instruction set and fills in one table for each dtype.
//
// Vectors run along positions. A source channel is packed into a plane of "reals" (float, or double for float64) in
// which every filter tap is one constant offset, so any list of channels costs the same.
#pragma once

#include <cstdint>

#include "core/tables.h"
#include "cpu/patch_kernels.h"
#include "cpu/strip_kernels.h"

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

// Copies the windows' channels into consecutive planes, with zeros for padding and in one more vector behind.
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
  // What the next call will write, to fetch meanwhile. It has offsets for at least as many slots as here.
  SlotMap next_slots;
  int32_t next_channel;
};

// The results of a work item that fit the registers together. Its weights are packed as [phase][feed][tap][row].
struct Tile {
  int32_t item, first_row, rows;
  int32_t feeds;         // distinct source channels
  int64_t first_feed;    // over all parts of items, whose tiles share their feeds
  int64_t first_weight;  // for one tap, within its panel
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
  int32_t live_taps;
  TapRange taps;
  int32_t vectors;
  const void* sources;
  const int32_t* offsets;  // into the sources, as [part][phase][feed][tap]
  void* weights;
  void* results;  // one plane for each channel from first_channel on
  int64_t result_plane_size;
  int32_t first_channel;
  bool add;  // to the weights that are there
};

// Winograd's F(results, taps). Its pairs of points are those that magnify rounding errors least, by `error_gain`.
struct WinogradSize {
  int32_t results, taps;
  double pairs[4], error_gain;

  constexpr int32_t points() const { return results + taps - 1; }
};
constexpr int kMostWinogradTaps = 5;
constexpr WinogradSize kWinogradSizes[] = {
    {1, 1, {}, 1},
    {4, 2, {0.375, 1.25}, 1.7},
    {7, 2, {0.5, 1, 2}, 5.0},
    {8, 2, {0.25, 0.625, 1.125, 2.125}, 7.8},
    {4, 3, {0.625, 1.5}, 2.2},
    {5, 3, {0.3125, 0.875, 1.75}, 3.1},
    {7, 3, {0.25, 0.625, 1.125, 2.25}, 7.0},
    {8, 3, {0.4375, 0.75, 1.25, 2.5}, 10.9},
    {4, 5, {0.5, 1, 2}, 4.4},
    {5, 5, {0.25, 0.625, 1.125, 2.25}, 6.5},
};

// Multiplies rows of `length` reals by a small matrix, for each of some parts. It may work in place.
struct Transform {
  struct Rows {
    void* start;
    int64_t row_step, part_step;
    int64_t vector_step = 0;  // where a row's vectors do not lie end to end
  } from, to;
  int64_t parts, length;
  bool add;  // to the weights that are there
};

// "Spread" goes to one row for each point, and "collect" comes back.
struct Winograd {
  WinogradSize size;
  void (*spread_sources)(const Transform&);
  void (*spread_results)(const Transform&);
  void (*spread_weights)(const Transform&);
  void (*collect_results)(const Transform&);
  void (*collect_weights)(const Transform&);
  // For patches:
  void (*spread_source_stripe)(const StripeTransform&);
  void (*spread_result_stripe)(const StripeTransform&);
  void (*collect_stripe)(const StripeTransform&);
  void (*spread_weight_row)(const WeightRow&);
  void (*collect_weight_row)(const WeightRow&);
  const float* weight_factors;  // [point][tap]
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
  void (*multiply)(const Product&, const Tile&);
  void (*correlate)(const Product&, const Tile&);
  void (*add)(const void* terms, void* sums, int64_t count);
  Table<Winograd> winograds;
  InPlaceKernels in_place;
  PatchKernels patches;
};

// Indexed by bs_dtype.
extern const Kernels kernels_baseline[4], kernels_avx2[4], kernels_avx512[4];

}  // namespace blocksparse::cpu
