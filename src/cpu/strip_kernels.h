// The inner loops that work on channels-last tensors in place, with vectors along the channels. They skip all packing
// of images, but need results that lie side by side. Positions come as tables of addresses, so strides, dilation and
// padding cost nothing here.
#pragma once

#include <cstdint>

#include "core/tables.h"

namespace blocksparse::cpu {

// Every tile's height divides it.
constexpr int kChunkPositions = 96;

// Neighbouring result channels, of one of two kinds.
//
// A wide strip is up to a few vectors of an item's results. A source is broadcast, and its weights are [tap][feed]
// [vector].
//
// A diagonal strip is one vector whose results each read their own aligned group of `group_size` lanes, as in a
// depthwise or narrowly grouped layer. Its weights are [tap][turn], where turn t takes source lane i to result i ^ t.
struct Strip {
  int32_t first_channel, channel_count;
  int32_t feeds;  // or the group size
  const int32_t* feed_channels;
  int64_t first_weight;  // for one tap
  int32_t item, first_row;
  const int32_t* merged_feeds;  // as in Tile
};

// Up to kChunkPositions positions of one phase. The tables are full: padding reads zeros and writes to a spare row.
struct Chunk {
  int32_t positions, taps;
  const char* const* sources;  // [tap][position]
  char* const* results;
};

// Fetches the next chunk a little with each step of the products, so that memory and arithmetic overlap.
struct Lookahead {
  uintptr_t at;
  float bytes_per_product;  // of a position and a feed
};

struct StripProduct {
  Chunk chunk;
  Table<Strip> strips;
  float* weights;  // of all strips, each with `live_taps` taps
  int32_t live_taps, first_tap;
  const void* bias;
  bool relu;
  bool add;              // to the gradient that is there
  int64_t lead;          // for diagonal strips: elements from what is in use to what should be fetched
  int32_t newest_tap;    // the one that reads furthest on
  float* gradients;      // room for a chunk of a strip
  Lookahead* lookahead;  // for wide strips
};

struct StripKernels {
  void (*multiply)(const StripProduct&);
  void (*correlate)(const StripProduct&);
};

// A wide strip's weights, and the filter that they come from or go to.
struct StripWeights {
  const ChannelGrid& grid;
  const Strip& strip;
  Table<int32_t> tap_places;  // of each tap of the filter; negative for those that the strip leaves out
  int64_t tap_count, tap_step, feed_step, vector_step;
  float* weights;
  void* filter;
};

struct InPlaceKernels {
  StripKernels wide, diagonal;  // null where the dtype has none
  // A wide strip of bfloat16 by dot products, for processors that have them. A step is two neighbouring sources, whose
  // weights `pair_weights` has put side by side in the first half of each tap's floats. Null for other dtypes.
  void (*multiply_pairs)(const StripProduct&);
  void (*pair_weights)(const StripWeights&);
  int32_t wide_vectors;
  void (*pack_weights)(const StripWeights&);
  void (*unpack_weights)(const StripWeights&);
  // Between `count` floats and the elements of the filter at indices[i] + tap.
  void (*gather)(const void* filter, const int32_t* indices, int32_t tap, float* to, int64_t count);
  void (*scatter)(const float* from, const int32_t* indices, int32_t tap, void* filter, int64_t count);
};

}  // namespace blocksparse::cpu
