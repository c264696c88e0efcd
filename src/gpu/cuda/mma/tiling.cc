#include "gpu/cuda/mma/tiling.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace blocksparse::cuda {
namespace {

constexpr int kEdge = BsrMatrix::kEdge;

// A block column, above the number of its repeat.
using Key = int64_t;

std::vector<Key> keys_of(Table<int32_t> columns) {
  std::vector<Key> keys;
  for (Key column : columns)
    keys.push_back(!keys.empty() && keys.back() >> 32 == column ? keys.back() + 1 : column << 32);
  return keys;
}

// Those that any of the rows has, in order.
std::vector<Key> merged_keys(const BsrMatrix& matrix, int32_t first_row, int32_t end_row) {
  std::vector<Key> merged;
  for (int32_t row = first_row; row < end_row; ++row) {
    const std::vector<Key> earlier = std::move(merged), own = keys_of(matrix.columns_of(row));
    merged.clear();
    std::set_union(earlier.begin(), earlier.end(), own.begin(), own.end(), std::back_inserter(merged));
  }
  return merged;
}

}  // namespace

std::shared_ptr<const MmaTiling> MmaTiling::of(const ChannelPlan& plan, bool forward, ChannelOrder order,
                                               int shape_index) {
  return plan.cache.get<MmaTiling>({forward, static_cast<int>(order), shape_index}, BsrMatrix::of(plan, forward, order),
                                   shape_index);
}

// Cuts a list into ranges of at most `most`. A group that would fill more than half a range gets ranges of its own,
// since mixing it with others would double their work.
std::vector<MmaTiling::Range> MmaTiling::cut(const std::vector<int32_t>& groups, int32_t most) {
  const int32_t count = groups.size();
  std::vector<Range> ranges;
  bool is_open = false;
  for (int32_t first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && groups[end] == groups[first];) ++end;
    const bool is_large = 2 * (end - first) > most;
    is_open &= !is_large;
    for (int32_t member = first; member < end; ++member) {
      if (!is_open || member - ranges.back().first == most) ranges.push_back({member, member});
      ++ranges.back().end;
      is_open = true;
    }
    is_open = !is_large;
  }
  return ranges;
}

MmaTiling::MmaTiling(std::shared_ptr<const BsrMatrix> matrix, int index)
    : shape_index(index), shape(kMmaShapes[index]), channels(kEdge, -1), first_blocks{0}, matrix_(std::move(matrix)) {
  // The first list is that of a row which only fills a tile.
  channels.insert(channels.end(), matrix_->row_channels.begin(), matrix_->row_channels.end());
  channels.insert(channels.end(), matrix_->column_channels.begin(), matrix_->column_channels.end());

  const std::vector<int32_t>& groups = matrix_->row_groups;
  const std::vector<Range> warp_tiles = cut(groups, shape.warp_rows);
  std::vector<int32_t> first_groups;
  for (const Range& rows : warp_tiles) first_groups.push_back(groups[rows.first]);
  // A row tile's rows are neighbours, so that its results fill whole sectors. The planner's z-order orders the tiles.
  std::vector<Range> ranges = cut(first_groups, shape.warp_tiles);
  std::stable_sort(ranges.begin(), ranges.end(),
                   [&](const Range& a, const Range& b) { return first_groups[a.first] < first_groups[b.first]; });
  for (const Range& range : ranges) add_row_tile(table_of(warp_tiles).slice(range.first, range.end - range.first));
}

ChannelVector MmaTiling::vector_at(int32_t list, uint16_t mask) const {
  ChannelVector vector{list, channels[list] % kEdge == 0 ? channels[list] : -1, 0, 0};
  for (int i = 0; i < kEdge; ++i) {
    if (channels[list + i] != vector.start + i) vector.start = -1;
    if (channels[list + i] >= 0) vector.used |= mask & 1 << i;
  }
  return vector;
}

void MmaTiling::add_row_tile(Table<Range> warp_tiles) {
  std::vector<std::pair<Key, int>> uses;
  for (int warp = 0; warp < shape.warp_tiles; ++warp) {
    const Range rows = warp < warp_tiles.size ? warp_tiles[warp] : Range{0, 0};
    for (int32_t row = rows.first; row < rows.first + shape.warp_rows; ++row) {
      results.push_back(vector_at(row < rows.end ? (1 + row) * kEdge : 0, 0xFF));
    }
    const std::vector<Key> keys = merged_keys(*matrix_, rows.first, rows.end);
    for (Key key : keys) uses.emplace_back(key, warp);
    first_blocks.push_back(first_blocks.back() + keys.size());
    rows_of_warp_tiles_.push_back(rows);
  }

  std::sort(uses.begin(), uses.end());
  const int32_t first_source = sources.size();
  for (size_t use = 0; use < uses.size(); ++use) {
    if (use == 0 || uses[use].first != uses[use - 1].first) {
      const int32_t column = uses[use].first >> 32;
      sources.push_back(vector_at((1 + matrix_->row_count() + column) * kEdge, matrix_->column_masks[column]));
    }
    sources.back().warps |= 1 << uses[use].second;
  }
  row_tiles.push_back({first_source, static_cast<int32_t>(sources.size()) - first_source});
}

int32_t MmaTiling::most_sources() const {
  int32_t most = 0;
  for (const RowTile& row_tile : row_tiles) most = std::max(most, row_tile.source_count);
  return most;
}

std::vector<int32_t> MmaTiling::pairs() const {
  constexpr int64_t kEntries = BsrMatrix::kBlockEntries;
  const std::vector<int32_t> unmerged = matrix_->pairs();
  std::vector<int32_t> entries(block_count() * block_entries(), -1);
  for (size_t warp_tile = 0; warp_tile < rows_of_warp_tiles_.size(); ++warp_tile) {
    const Range rows = rows_of_warp_tiles_[warp_tile];
    const std::vector<Key> merged = merged_keys(*matrix_, rows.first, rows.end);
    for (int32_t row = rows.first; row < rows.end; ++row) {
      int64_t from = matrix_->row_starts[row];
      for (Key key : keys_of(matrix_->columns_of(row))) {
        const int64_t block =
            first_blocks[warp_tile] + (std::lower_bound(merged.begin(), merged.end(), key) - merged.begin());
        std::copy_n(&unmerged[from++ * kEntries], kEntries,
                    &entries[(block * shape.warp_rows + row - rows.first) * kEntries]);
      }
    }
  }
  return entries;
}

JobList::JobList(const MmaTiling& tiling, int64_t taps, int32_t vectors) {
  const MmaShape shape = tiling.shape;
  for (int32_t row_tile = 0; row_tile < static_cast<int32_t>(tiling.row_tiles.size()); ++row_tile) {
    const ChannelVector* sources = tiling.sources.data() + tiling.row_tiles[row_tile].first_source;
    std::vector<int64_t> next_blocks(&tiling.first_blocks[row_tile * shape.warp_tiles],
                                     &tiling.first_blocks[(row_tile + 1) * shape.warp_tiles]);
    for (int32_t first = 0, count; first < tiling.row_tiles[row_tile].source_count; first += count) {
      // Take sources for as long as their slices fit the warps of one thread block.
      std::vector<uint32_t> masks(shape.warp_tiles);
      for (count = 0; count < vectors && first + count < tiling.row_tiles[row_tile].source_count; ++count) {
        std::vector<uint32_t> grown = masks;
        int64_t warps = 0;
        for (int warp_tile = 0; warp_tile < shape.warp_tiles; ++warp_tile) {
          grown[warp_tile] |= (sources[first + count].warps >> warp_tile & 1) << count;
          warps += ceil_div(__builtin_popcount(grown[warp_tile]) * taps, shape.slices);
        }
        if (count > 0 && warps > kJobWarps) break;
        masks = grown;
      }

      // Warps that would idle take some of the work of the others.
      const auto warps_needed = [&](int64_t slices_in_warp) {
        int64_t warps = 0;
        for (uint32_t mask : masks) warps += ceil_div(__builtin_popcount(mask) * taps, slices_in_warp);
        return warps;
      };
      int64_t most = shape.slices;
      while (most > 2 && warps_needed(most - 2) <= kJobWarps) most -= 2;

      for (int warp_tile = 0; warp_tile < shape.warp_tiles; ++warp_tile) {
        const int64_t blocks = __builtin_popcount(masks[warp_tile]);
        for (int64_t slice = 0; slice < blocks * taps; slice += most) {
          if (warp_jobs.size() % kJobWarps == 0)
            jobs.push_back({row_tile, int32_t(sources + first - tiling.sources.data()), count, 0});
          uint32_t mask = masks[warp_tile];
          for (int64_t block = 0; block < slice / taps; ++block) mask &= mask - 1;
          jobs.back().warp_tiles |= 1 << warp_tile;
          warp_jobs.push_back({int32_t(next_blocks[warp_tile] * taps + slice), int32_t(slice % taps), uint16_t(mask),
                               uint8_t(warp_tile), uint8_t(std::min(most, blocks * taps - slice))});
        }
        next_blocks[warp_tile] += blocks;
      }
      warp_jobs.resize(round_up(warp_jobs.size(), kJobWarps), WarpJob{});
    }
  }
}

}  // namespace blocksparse::cuda
