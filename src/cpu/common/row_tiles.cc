#include "cpu/common/row_tiles.h"

#include <algorithm>
#include <array>

#include "cpu/common/census.h"

namespace blocksparse::cpu {

RowTiling::RowTiling(const ChannelGrid& grid, int32_t tile_rows) {
  std::vector<std::array<int32_t, 3>> parts;  // first result, item, first row
  int64_t feed_count = 0;
  for (int32_t index = 0; index < grid.items.size; ++index) {
    const Item& item = grid.items[index];
    for (int32_t row = 0; row < item.result_count; row += kPartRows, feed_count += item.feed_count) {
      parts.push_back({grid.results[item.first_result + row], index, row});
    }
  }
  std::sort(parts.begin(), parts.end());
  merged_feeds.reserve(feed_count);  // tiles point into it
  std::vector<int64_t> last_feed_of_channel(grid.source_channels, -1);
  for (const auto& [head, item, row] : parts) add_part(grid, item, row, tile_rows, last_feed_of_channel);
}

// A channel that several links hold becomes one feed, whose weights are added when they are packed.
void RowTiling::add_part(const ChannelGrid& grid, int32_t index, int32_t first_row, int32_t tile_rows,
                         std::vector<int64_t>& last_feed_of_channel) {
  const Item& item = grid.items[index];
  const int64_t first_feed = feed_channels.size(), first_merged = merged_feeds.size();
  for (const Link& link : grid.links.slice(item.first_link, item.link_count)) {
    const BlockView block = grid.view(link);
    for (int32_t channel : grid.channels.slice(block.first_source, block.source_count)) {
      int64_t& feed = last_feed_of_channel[channel];
      if (feed < first_feed) {
        feed = feed_channels.size();
        feed_channels.push_back(channel);
      }
      merged_feeds.push_back(feed - first_feed);
    }
  }
  const int32_t feeds = feed_channels.size() - first_feed;
  if (feeds == item.feed_count) merged_feeds.resize(first_merged);
  const int32_t* merged = feeds == item.feed_count ? nullptr : &merged_feeds[first_merged];
  const int32_t end = std::min<int32_t>(item.result_count, first_row + kPartRows);
  for (int32_t row = first_row; row < end; row += tile_rows) {
    const int32_t rows = std::min(tile_rows, end - row);
    tiles.push_back(
        {index, row, rows, feeds, first_feed, weight_count, &grid.results[item.first_result + row], merged});
    most_tile_weights = std::max(most_tile_weights, int64_t{rows} * feeds);
    weight_count += int64_t{rows} * feeds;
  }
}

std::string RowTiling::describe() const {
  Census census(tiles.size(), "register tiles");
  for (const RowTile& tile : tiles) {
    census.count("scattered", tile.results[tile.rows - 1] - tile.results[0] != tile.rows - 1);
    census.count("unconnected", tile.feeds == 0);
    census.count("with merged feeds", tile.merged_feeds);
  }
  return census.text();
}

}  // namespace blocksparse::cpu
