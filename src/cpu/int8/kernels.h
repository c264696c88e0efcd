// The int8 kernels, as the driver sees them. isa/kernels.cc defines them, once for each instruction set.
//
// Images are planes of *quads*: a 32-bit word holds four channels of one pixel, and the whole batch is one run of
// pixels. Vectors run along the pixels. For a *tile* of up to 64 results, each quad at each tap (a *feed*) is gathered
// into a *row* of the scratch, so any layer becomes a 1x1 layer on aligned rows. A *block* is four weights of one feed
// for one output: it is broadcast and multiplied with its row. As many rows as stay in the first-level cache are a
// *chunk*, over which all outputs pass before the next is gathered.
#pragma once

#include <cstdint>

namespace blocksparse::cpu::int8 {

constexpr int kQuad = 4, kTilePixels = 64;
constexpr int kOffsetUnit = 8;  // bytes, in which blocks name their rows

// Pixels that lie evenly in the source, and side by side in a row.
struct Run {
  int64_t pixel;  // the first one's, in its plane
  int32_t place, count;
};

// One tap of one tile, for some neighbouring quads. A run may cover padding, which the fills then overwrite.
struct Gather {
  const uint32_t* planes;
  int64_t plane_pixels, readable_pixels;  // the second counts from the last of these planes to the tensor's end
  int32_t quads, stride;
  const Run *runs, *runs_end, *fills, *fills_end;
  uint32_t padding;
  char* rows;
  int64_t quad_bytes;  // from one quad's row to the next one's
};

// An output's blocks in one chunk come in *groups* of these kinds, in this order. AVX2 adds a group's products in 16
// bits, and widens them once: the packer has made sure that no image can saturate them. For large weights it *centres*
// the last two kinds. Their pixels are signed, and are flipped where a weight is negative, so the same 16 bits hold
// twice as much. Such a group has the sizes of its blocks' weights, and then their flips.
enum GroupKind { kFour, kPair, kLargePair, kSingle, kGroupKinds };
constexpr int kGroupBlocks[kGroupKinds] = {4, 2, 2, 1};

// The work of four neighbouring outputs on one chunk.
struct Visit {
  int32_t quad;
  bool is_first, is_last;  // of that quad's visits
  uint16_t groups[kQuad][kGroupKinds];
  // Where the four have nearly the same feeds, as in a dense layer, a dot-product instruction would wait for its loads.
  // They then have no groups, but so many feeds with a block of each, and one load serves them all.
  uint16_t common_feeds;
  int64_t first_weight, first_offset;
};

// activation(rounded(scale * sum + bias) + residual), with all that is known beforehand multiplied out.
struct Rescaling {
  const uint32_t* starts;  // of each output's sum, which take out the source's zero point
  const float *scales, *biases;
  bool rounds_sums;
  float least_sum, most_sum, sum_step, offset;  // of that rounding, and what follows it
  float residual_step;
  int32_t activation;  // BS_LINEAR if the clamp below is all of it
  float slope, steps_in_one;
  float least, most;
  int32_t zero_point;
};

// What the next tile will gather, to be fetched a little with each visit.
struct Lookahead {
  const char* start;
  int64_t plane_bytes;
  int32_t planes, lines, planes_in_visit;
};

struct Tile {
  const char* rows;
  int32_t pixels;
  const Visit *visits, *visits_end;
  const uint32_t* weights;
  const uint16_t* offsets;
  int32_t* sums;  // [quad][channel][kTilePixels]: one quad's worth, and then those of quads with several visits
  int32_t first_quad, end_quad;  // of the task
  bool follows_tile;  // whether this thread has just done the tile before, which fetched the first results of this one
  int32_t next_pixels;  // of the tile after, if this thread is to do it
  int32_t taps;
  Lookahead lookahead;

  const Rescaling* rescaling;
  int64_t first_pixel, plane_pixels;
  const uint32_t* residual;  // or null
  uint32_t* result;          // or null, for floats in channels first
  float* floats;
  int64_t image_pixels, channels;
};

struct Kernels {
  const char* name;
  int32_t lanes, row_bytes;
  bool merges;   // whether a group is added in 16 bits
  int32_t bias;  // that gathering takes from each value, for an instruction that wants them signed
  // Whether there is a dot product. Depthwise weights are then one tap in its channel's byte, and otherwise two taps in
  // 16 bits each.
  bool has_dot;
  void (*gather)(const Gather&);
  // For an image of three channels: every fourth tap's go into the spare bytes of the three rows before its own.
  void (*share_rows)(char* rows, int32_t taps, int32_t pixels);
  void (*multiply)(const Tile&);
  // The visits' quads are those of the rows, in order. Weights are [tap or pair of taps][channel].
  void (*multiply_depthwise)(const Tile&);
  void (*take_largest)(const Tile&);                                                       // likewise
  void (*look_up)(const uint8_t* table, const uint8_t* from, uint8_t* to, int64_t count);  // which may be in place
  // Between `count` pixels of up to four channels, `pitch` bytes apart, and their quads. `flip` is xored into each.
  void (*interleave)(const uint8_t* channels, int64_t pitch, int32_t present, uint32_t flip, uint32_t* quads,
                     int64_t count);
  void (*deinterleave)(const uint32_t* quads, uint32_t flip, uint8_t* channels, int64_t pitch, int32_t present,
                       int64_t count);
};

extern const Kernels avx512_vnni, avx_vnni, avx2, arm_dot, portable;

}  // namespace blocksparse::cpu::int8
