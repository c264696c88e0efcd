// The arguments and the launchers of the tensor-core kernels. A launcher queues work and returns.
//
// The kernels multiply by the map's BSR matrix (core/bsr.h). A *warp tile* is the 1, 2 or 4 block rows of one warp, and
// a *row tile* the warp tiles of one thread block. The rows of a warp tile are merged, so here a *block* is a warp tile
// by one block column. A *slice* is a block at one tap.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda {

// The 8 channels of a block row or of a block column.
struct ChannelVector {
  int32_t list;    // where its channels are listed, -1 standing for none
  int32_t start;   // its first channel if they are consecutive from a multiple of 8, or else -1
  uint16_t used;   // a bit for each channel that counts
  uint16_t warps;  // of a source: a bit for each warp tile of the row tile that it feeds
};

// The block columns that any of its warps reads.
struct RowTile {
  int32_t first_source, source_count;
};

struct TiledBsr {
  const int32_t* channels;
  const ChannelVector *sources, *results;
  const RowTile* row_tiles;
  const int32_t* first_blocks;  // of each warp tile
  const int32_t* pairs;         // [block][row of the warp tile][source][result]: the pair in the filter, or -1
  int32_t block_count;
};

// A thread block of the filter gradient stages some sources of a row tile, and each of its warps sums a run of slices
// of one warp tile.
struct Job {
  int32_t row_tile, first_source, source_count;
  int32_t warp_tiles;  // a bit for each that it works on
};
struct WarpJob {
  int32_t first_slice, first_tap;
  uint16_t sources;  // a bit for each of the job's sources that has one of the slices
  uint8_t warp_tile, slice_count;
};
constexpr int kJobWarps = 8;

// The source positions that an image tile reads. Along an axis, place segment * length + i holds the source (tile's
// first position + i) * step + offset. The offset is first_offset + segment, or that of the segment's own tap where
// taps lie far apart.
struct HaloAxis {
  Magic by_extent, by_length;
  int64_t first_offset;
  int32_t pitch;
  bool per_tap;
};
struct Halo {
  HaloAxis axes[3];
  int32_t sample_pitch, positions;
};

// Shared memory starts with the halo position that each position of a tile reads. The halo's offsets follow.
constexpr int kSourceOffsetsAt = kTilePositions * sizeof(int32_t);

// Shared memory holds a row of `vectors` sources, a power of two, for each halo position. Offsets into it are in bytes.
struct Staging {
  Halo halo;
  int32_t vectors, row_bytes;
  int32_t result_offsets_at, tap_offsets_at, buffers_at, buffer_bytes, shared_bytes;
};

// A row is padded to an odd multiple of 16 bytes, so that eight rows cover all the banks.
BS_ANYWHERE constexpr int32_t padded_row_bytes(int32_t vectors, int32_t element_bytes) {
  return vectors * 8 * element_bytes + 16;
}

struct MmaShape {
  int warp_rows;                          // block rows in a warp tile
  int warp_tiles;                         // in a row tile
  int slices;                             // in a warp's job
  int convolve_blocks, correlate_blocks;  // thread blocks that the registers of a multiprocessor must hold
};
constexpr MmaShape kMmaShapes[] = {{1, 8, 10, 3, 2}, {2, 4, 18, 3, 1}, {4, 4, 18, 2, 1}};

// Calls body(std::integral_constant<int, shape>).
template <typename Body>
void with_shape(int shape, Body body) {
  static_assert(sizeof kMmaShapes == 3 * sizeof(MmaShape));
  if (shape == 0) body(std::integral_constant<int, 0>{});
  if (shape == 1) body(std::integral_constant<int, 1>{});
  if (shape == 2) body(std::integral_constant<int, 2>{});
}

void pack_weights(const Queue& queue, int32_t dtype, int shape, const Image& image, const TiledBsr& matrix,
                  const void* filter, void* packed);
void mma_convolve(const Queue& queue, int32_t dtype, int shape, const Convolution& job, const TiledBsr& matrix,
                  const Staging& staging, const void* packed);
void mma_correlate(const Queue& queue, int32_t dtype, int shape, const Correlation& job, const TiledBsr& matrix,
                   const Staging& staging, Table<Job> jobs, const WarpJob* warp_jobs);

}  // namespace blocksparse::cuda
