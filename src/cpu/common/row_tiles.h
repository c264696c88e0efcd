// A direction's work items, cut into register tiles. This depends on the channel tables and the register count alone.
#pragma once

#include <string>
#include <vector>

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// An item is cut into parts of this many results, which are sorted by channel. The tiles of a part share their feeds.
constexpr int kPartRows = 16;

inline bool starts_part(const RowTile& tile) { return tile.first_row % kPartRows == 0; }

struct RowTiling {
  RowTiling(const ChannelGrid& grid, int32_t tile_rows);

  Table<int32_t> feeds_of(const RowTile& tile) const { return {feed_channels.data() + tile.first_feed, tile.feeds}; }
  std::string describe() const;

  std::vector<RowTile> tiles;
  std::vector<int32_t> feed_channels, merged_feeds;
  int64_t weight_count = 0, most_tile_weights = 0;  // for one tap

 private:
  void add_part(const ChannelGrid& grid, int32_t item, int32_t first_row, int32_t tile_rows,
                std::vector<int64_t>& last_feed_of_channel);
};

}  // namespace blocksparse::cpu
