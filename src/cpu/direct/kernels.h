// The kernels of direct convolution, as the driver sees them.
//
// Vectors run along positions. A source channel is packed into a plane of reals in which every filter tap is one
// constant offset. Weights are broadcast, so any list of channels costs the same.
#pragma once

#include "cpu/common/kernels.h"
#include "cpu/direct/lookahead.h"

namespace blocksparse::cpu {

// A column tile is the positions that go through the products together: up to this many vectors.
constexpr int kColumnTileVectors = 6;

// Images of 7x7 and 14x14 end just past a whole vector. Where the last has no more positions than this, a register tile
// of kFoldedRows results folds them all into one vector, and so takes one product for it rather than four.
constexpr int kFoldedRows = 4;
constexpr int foldable_positions(int lanes, int real_bytes) {
  return lanes >= 8 && real_bytes == sizeof(float) ? lanes / kFoldedRows : 0;
}

// Up to `lanes` neighbouring channels, of which those in `mask` are wanted.
struct ChannelWindow {
  int32_t first_channel;
  uint32_t mask;
};

// Up to `lanes` pixels of a plane that lie evenly spaced in a channels-first tensor.
struct Piece {
  int64_t offset;
  int32_t pixel, count;
};

// Where in a tensor each pixel of a plane lies.
struct PixelMap {
  const int64_t* offsets;  // of channel 0, for whole vectors of pixels; negative for padding
  int32_t vectors;
  // The same for channels first, as pieces in ascending order:
  const Piece* pieces;
  int32_t piece_count;
  int64_t step, channel_stride;
};

// Copies the windows' channels into consecutive planes, with zeros for padding and in one more vector behind.
struct Pack {
  const void* tensor;
  PixelMap pixels;
  Table<ChannelWindow> windows;
  void* planes;
  int64_t plane_size;
};

// Copies planes into consecutive channels, through the epilogue.
struct Unpack {
  void* tensor;
  PixelMap pixels;
  int32_t first_channel, channel_count;
  const void* planes;
  int64_t plane_size;
  const Epilogue& epilogue;
  // What the next call will write, to fetch meanwhile. It has offsets for at least as many pixels as here.
  PixelMap next_pixels;
  int32_t next_channel;
};

struct ImageKernels {
  void (*pack[2])(const Pack&);  // by bs_layout
  void (*unpack[2])(const Unpack&);
};

// A tile's weights are packed as [phase][feed][tap][row].
struct WeightKernels {
  void (*pack)(const ChannelGrid&, const RowTile&, const Taps&, const void* filter, void* weights);
  void (*unpack)(const ChannelGrid&, const RowTile&, const UpdatItem&, const Taps&, const void* weights, void* filter);
};

// For some vectors of positions, multiplies sources by weights into results, or results by sources into weights.
struct Product {
  int32_t live_taps;
  TapRange taps;
  int32_t vectors;
  bool can_fold_last;  // for multiply: see foldable_positions
  const void* sources;
  const int32_t* offsets;  // into the sources, as [part][phase][feed][tap]
  void* weights;           // of the tile
  void* results;           // one plane for each channel from first_channel on
  int64_t result_plane_size;
  int32_t first_channel;
  bool add;              // to the weights that are there
  Lookahead* lookahead;  // for multiply
};

struct ProductKernels {
  void (*multiply)(const Product&, const RowTile&);
  void (*correlate)(const Product&, const RowTile&);
};

}  // namespace blocksparse::cpu
