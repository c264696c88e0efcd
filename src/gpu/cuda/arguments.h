// What the kernels are given: plain structs whose pointers lead to device memory.
#pragma once

#include "core/problem.h"
#include "core/tables.h"

namespace blocksparse::cuda {

constexpr int kWarpSize = 32;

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

// The forward pass or the input gradient. Block x is (tile, phase, item or panel), and block y a group of samples.
struct Convolution {
  Image image;
  Tensor source, result;
  const void* bias;
  bool relu;
  Magic by_items, by_phases;
  int32_t first_tile;
  int64_t first_group;
};

// The filter gradient. Block y is a share of the tiles of all groups of samples, with partial sums of its own.
struct Correlation {
  Image image;
  Tensor source, result;
  int64_t tiles_in_share, tiles_in_all;
  void* partial_sums;
  int64_t partial_count;
};

// ---- The FMA kernels ----

constexpr int kFmaThreads = 128;
constexpr int kFmaSteps = 32;            // (feed, tap) pairs in shared memory at a time
constexpr int kCorrelatePositions = 64;  // of a tile, at a time

// ---- The tensor-core kernels ----

// Eight channels, the unit of both edges of a matrix.
struct Octet {
  int32_t list;     // where its channels are listed, -1 standing for none
  int32_t start;    // its first channel if they are consecutive from a multiple of 8, or else -1
  uint16_t used;    // a bit for each channel that counts
  uint16_t strips;  // of a source: a bit for each strip of the panel that it feeds
};

// A strip is the result octets of one warp, and a panel the strips of one block. A cell is a strip by a source octet.
struct Panel {
  int32_t first_source, source_count;
};

struct Cells {
  const int32_t* channels;
  const Octet *sources, *results;
  const Panel* panels;
  const int32_t* first_cells;  // of each strip
  const int32_t* pairs;        // [cell][result octet][source][result]: the pair in the filter, or -1
  int32_t count;
};

// A slice is one cell at one tap. A block of the filter gradient stages some sources of a panel, and each of its warps
// sums a run of slices of one strip.
struct Job {
  int32_t panel, first_source, source_count, strips;
};
struct WarpJob {
  int32_t first_slice, first_tap;
  uint16_t sources;  // a bit for each of the job's sources that has one of the slices
  uint8_t strip, slice_count;
};
constexpr int kJobWarps = 8;

// The sources of a tile, in slots. Along an axis, slot segment * length + i holds the source (tile's first position +
// i) * step + offset. The offset is first_offset + segment, or that of the segment's own tap where taps lie far apart.
struct HaloAxis {
  Magic by_extent, by_length;
  int64_t first_offset;
  int32_t pitch;
  bool per_tap;
};
struct Halo {
  HaloAxis axes[3];
  int32_t sample_pitch, slots;
};

// Shared memory starts with the row that each position of a tile reads. The offsets of the slots follow.
constexpr int kSourceOffsetsAt = kTilePositions * sizeof(int32_t);

// Shared memory holds `octets` sources at a time, a power of two. Offsets into it are in bytes.
struct Staging {
  Halo halo;
  int32_t octets, row_bytes;
  int32_t result_offsets_at, tap_offsets_at, buffers_at, buffer_bytes, shared_bytes;
};

// A row is padded to an odd number of 16-byte chunks, so that eight rows cover all the banks.
BS_ANYWHERE constexpr int32_t padded_row_bytes(int32_t octets, int32_t element_bytes) {
  return octets * 8 * element_bytes + 16;
}

struct MmaShape {
  int octets;                             // in a strip
  int strips;                             // in a panel
  int slices;                             // in a warp's job
  int convolve_blocks, correlate_blocks;  // that the registers of a multiprocessor must hold
};
constexpr MmaShape kMmaShapes[] = {{1, 8, 10, 3, 2}, {2, 4, 18, 3, 1}, {4, 4, 18, 2, 1}};

// ---- The copies around cuDNN ----

// Dense tensors of one layout that differ in their channels alone.
struct Planes {
  int64_t batch, positions;
  bool channels_last;
};

// One term of a result channel: a column of the partial results that start at `offset` elements into the scratch.
struct Term {
  int64_t offset;
  int32_t width, column;
};

struct Combination {
  Planes planes;
  int32_t channels;
  void* result;
  bool adds_result;  // it already holds a term
  const void* scratch;
  const int32_t* first_terms;  // of each channel, and then the end
  const Term* terms;
  const void* bias;
  bool relu;
};

// A block's weights in the filter and in a copy, which may hold them as [output][tap][input].
struct WeightMove {
  int64_t first_in_copy;
  int32_t first_in_filter, count, inputs;
  bool inputs_last;
};

}  // namespace blocksparse::cuda
