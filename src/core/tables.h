// The rows of the planner's tables, as lut/layouts.py writes them (docs/internals/plan.md). Plain data, shared
// by every back end.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BS_ANYWHERE __host__ __device__
#else
#define BS_ANYWHERE
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the tables are little-endian");

namespace blocksparse {

// The same as lut/limits.py.
constexpr int64_t kMaxIndex = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxChannels = 1 << 22;
constexpr int64_t kMaxWeights = kMaxIndex;
constexpr int64_t kMaxTaps = 1 << 24;
constexpr int64_t kMaxPhases = 1 << 24;
constexpr int64_t kMaxImagePositions = int64_t{1} << 32;

// The largest tiles that the kernels accept.
constexpr int kTileChannels = 64;
constexpr int kTileFeeds = 64;
constexpr int kTilePositions = 128;

// A table's number in the directory. Those of one direction are its base plus their place.
enum TableNumber {
  kSizes = 1,
  kBlockLut = 2,
  kCkLut = 3,
  kUpdatGrid = 4,
  kSortedInputs = 5,
  kSortedOutputs = 6,
  kChecksum = 7,
  kFpropBase = 10,
  kBpropBase = 20,
  kCudnnCalls = 40,
  kCudnnBlocks = 41,
  kQuadSizes = 50,
  kQuadRows = 51,
  kQuadFeeds = 52,
  kMagicTrs = 100,
  kMpqBase = 110,
  kDhwBase = 120,
};
enum ChannelTablePlace { kGrid, kResults, kLinks, kPlaces, kBsrGroups, kBsrColumns, kSortedGroups, kSortedColumns };
enum ImageTablePlace { kAxes, kRuns, kPhases, kTiles, kMagic };

template <typename Row>
struct Table {
  const Row* rows;
  int64_t size;

  [[gnu::always_inline]] BS_ANYWHERE const Row& operator[](int64_t index) const { return rows[index]; }
  const Row* begin() const { return rows; }
  const Row* end() const { return rows + size; }
  Table slice(int64_t first, int64_t count) const { return {rows + first, count}; }
};

struct Sizes {
  int32_t in_channels, out_channels, pairs;
};

// ck_lut holds the block's inputs from first_channel on, then its outputs.
struct Block {
  int32_t first_channel, input_count, output_count, first_pair;
};

// Result channels that the same blocks feed.
struct Item {
  int32_t first_result, first_link, link_count, feed_count;
  uint16_t result_count, lanes;
};

// A block that feeds an item. From first_place on, `places` gives where the block lists each of the item's results.
struct Link {
  int32_t block, first_feed, first_place;
};

// Some of the feeds of a forward item, and the links that hold them.
struct UpdatItem {
  int32_t item, first_feed, first_link;
  uint16_t feed_count, link_count;
};

// Neighbouring block rows of a BSR matrix that have the same block columns.
struct BsrGroup {
  int32_t first_row, row_count, first_column, column_count;
};

// Blocks of one size, listed in cudnn_blocks, that are the groups of one call of cuDNN.
struct CudnnCall {
  int32_t first_block, block_count;
};

// A block as one direction sees it. Its source s and result r meet at first_pair + s * source_step + r * result_step.
struct BlockView {
  int32_t first_source, source_count, result_count, first_pair, source_step, result_step;
};

// The channel tables of the forward pass, or of the input gradient.
struct ChannelGrid {
  bool forward;
  int32_t source_channels, result_channels;
  Table<Block> blocks;
  Table<int32_t> channels;
  Table<Item> items;
  Table<int32_t> results;
  Table<Link> links;
  Table<int32_t> places;

  [[gnu::always_inline]] BS_ANYWHERE BlockView view(const Link& link) const {
    const Block block = blocks[link.block];
    const int32_t inputs = block.input_count, outputs = block.output_count;
    if (forward) return {block.first_channel, inputs, outputs, block.first_pair, 1, inputs};
    return {block.first_channel + inputs, outputs, inputs, block.first_pair, inputs, 1};
  }
};

// Exact for dividends from 0 to 2^31 - 1; lut/magic.py has the proof.
struct Magic {
  int32_t divisor;
  uint32_t multiplier;
  int32_t shift;

  BS_ANYWHERE int32_t divide(int32_t n) const { return uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift; }
};

struct AxisRow {
  int32_t result_size, source_size, filter_size, result_step, source_step;
  uint16_t tile_length, tile_samples;
};

// Through this tap, result first_result + i * result_step reads source first_source + i * source_step, for i < count.
struct Run {
  int32_t tap, first_result, first_source, count;
};

// Where each group of three divisors, one for each axis, starts in ImageGrid::magic.
enum MagicPlace { kByTileLength = 0, kByTileCount = 3, kByResultStep = 6, kImageDivisors = 9 };

// The image tables of one direction.
struct ImageGrid {
  Table<AxisRow> axes;
  Table<Run> runs;
  Table<int32_t> phases;  // each phase's first run, axis after axis, and then the end
  Table<int32_t> tiles;
  Table<Magic> magic;

  int64_t first_phase(int axis) const { return axis == 0 ? 0 : first_phase(axis - 1) + axes[axis - 1].result_step; }
  Table<Run> runs_of(int axis, int64_t phase) const {
    const int32_t* first = &phases[first_phase(axis) + phase];
    return runs.slice(first[0], first[1] - first[0]);
  }
  int64_t phase_count() const { return int64_t{axes[0].result_step} * axes[1].result_step * axes[2].result_step; }
  int64_t taps() const { return int64_t{axes[0].filter_size} * axes[1].filter_size * axes[2].filter_size; }
  int64_t result_positions() const { return int64_t{axes[0].result_size} * axes[1].result_size * axes[2].result_size; }
  int64_t source_positions() const { return int64_t{axes[0].source_size} * axes[1].source_size * axes[2].source_size; }
};

}  // namespace blocksparse
