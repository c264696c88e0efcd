// The kernels of indirect convolution, as the driver sees them. They have two kinds of VectorTile.
//
// A wide tile is up to a few vectors of an item's results. A source is broadcast, and the weights are [tap][feed]
// [vector].
//
// A diagonal tile is one vector whose results each read their own aligned group of `feeds` lanes, as in a depthwise or
// narrowly grouped layer. Its weights are [tap][turn], where turn t takes source lane i to result i ^ t.
#pragma once

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// Every tile's height divides the first, and a diagonal one's the second.
constexpr int kBufferPositions = 96, kTallestTile = 12;
// The filter gradient's last few taps read this far past the live ones in `IndirectionBuffer::sources`.
constexpr int kSpareTaps = 8;
// A wide tile's filter gradient copies a few feeds at a time, into a row of this many floats for each position.
constexpr int kPackedRow = 48;

// Where feeds come in runs of this many neighbours, as in dense layers and large blocks, a run is one unrolled step.
constexpr int kRunFeeds = 8, kColours = 3;

// The addresses of up to kBufferPositions positions of one phase. A tap in the padding reads a pixel of zeros. The
// tables repeat the last position to the end of a tile, whose results are then computed and stored more than once.
struct IndirectionBuffer {
  int32_t positions, taps;
  const char* const* sources;  // [tap][position]
  char* const* results;
};

// Fetches the next buffer's pixels, or the next group's weights, a little with each step of the products, so that
// memory and arithmetic overlap. The same prefetches in bursts between tiles are slower.
struct Lookahead {
  uintptr_t at;
  float bytes_per_product;  // of a position and a feed
};

struct IndirectProduct {
  IndirectionBuffer buffer;
  Table<VectorTile> tiles;
  float* weights;  // of all tiles, each with `live_taps` taps
  int32_t live_taps, first_tap;
  const Epilogue* epilogue;
  const void* result;    // the tensor that `buffer.results` point into
  bool add;              // to the gradient that is there
  int64_t lead;          // elements to what should be fetched; for wide tiles, to the phase's next position
  int64_t source_lead;   // the same in the sources, for runs of feeds
  int32_t newest_tap;    // the one that reads furthest on
  float* gradients;      // room for a tile and kPackedRow more, at all of a buffer's positions
  Lookahead* lookahead;  // for wide tiles; two for the filter gradient
};

// Null where the dtype has none.
struct IndirectProducts {
  void (*multiply)(const IndirectProduct&);
  void (*correlate)(const IndirectProduct&);
};

struct WideKernels {
  int32_t most_vectors;
  IndirectProducts products;
  // Set if the products are AVX-512's bfloat16 dot products, which not every such processor has. A step is then two
  // neighbouring sources, whose packed weights this puts side by side in the first half of each tap's floats.
  void (*pair_weights)(const TileWeights&);
  // A tile of one vector needs a load for each product. *Folded*, each result has a lane for each of `fold`
  // neighbouring feeds, so that one load of those serves up to as many vectors. The lanes are added at the end.
  int32_t fold;
  void (*multiply_folded)(const IndirectProduct&);
  void (*fold_weights)(const TileWeights&);
};

// For float32 tiles of `most_vectors` whole vectors, whose feeds come in runs.
struct RunKernels {
  void (*multiply)(const IndirectProduct&);
  void (*multiply_colours)(const IndirectProduct&);  // whose runs are the pixels of an RGB image
};

struct DiagonalKernels {
  IndirectProducts products;
  // Between `count` floats and the elements of the filter at indices[i] + tap.
  void (*gather)(const void* filter, const int32_t* indices, int32_t tap, float* to, int64_t count);
  void (*scatter)(const float* from, const int32_t* indices, int32_t tap, void* filter, int64_t count);
};

// A row of the filter that lands in the image.
struct FilterRow {
  int64_t source_offset;  // in elements, of the source row that it reads
  int32_t leftmost_tap;   // among the live ones
};

// Some neighbouring results of one row, for depthwise tiles (sliding.h).
struct SlidingRow {
  const void* source;
  void* result;
  const Epilogue* epilogue;
  Table<VectorTile> tiles;
  const float* weights;
  int32_t live_taps, tap_step;  // the step is to the tap on the right: -1 in the input gradient
  Table<FilterRow> rows;
  int64_t channels, columns;        // of the source
  int64_t first_column, positions;  // the column may lie in the padding
  int64_t result_offset;
};

struct SlidingKernels {
  void (*slide[3][2])(const SlidingRow&);  // for 3, 5 and 7 taps, and strides of 1 and 2
};

}  // namespace blocksparse::cpu
