#include "cpu/common/vector_tiles.h"

namespace blocksparse::cpu {

bool has_runs_of_feeds(const VectorTile& tile, int32_t length) {
  for (int32_t feed = 0; feed < tile.feeds; ++feed) {
    const int32_t first = tile.feed_channels[feed - feed % length];
    if (first % length || tile.feed_channels[feed] != first + feed % length) return false;
  }
  return tile.feeds % length == 0;
}

void VectorTiling::add(VectorTile tile) {
  tile.first_weight = weight_count;
  weight_count += weights_of(tile);
  tiles.push_back(tile);
}

void VectorTiling::add_wide_tiles(int32_t most_vectors) {
  std::vector<VectorTile> found;
  for (const RowTile& rows : rows_->tiles) {
    for (int32_t row = 1; row < rows.rows; ++row) {
      if (rows.results[row] != rows.results[0] + row) return;
    }
    VectorTile* last = found.empty() ? nullptr : &found.back();
    if (!last || last->item != rows.item || last->channel_count + rows.rows > most_vectors * lanes ||
        rows.results[0] != last->first_channel + last->channel_count ||
        rows.first_row != last->first_row + last->channel_count) {
      last = &found.emplace_back(VectorTile{rows.results[0], 0, rows.feeds, rows_->feeds_of(rows).rows, 0, rows.item,
                                            rows.first_row, rows.merged_feeds});
    }
    last->channel_count += rows.rows;
  }
  for (const VectorTile& tile : found) add(tile);
}

Census VectorTiling::census(const char* noun) const {
  Census census(tiles.size(), noun);
  for (const VectorTile& tile : tiles) {
    census.count("unconnected", tile.feeds == 0);
    census.count("with idle lanes", tile.channel_count % lanes);
    census.count("with merged feeds", tile.merged_feeds);
  }
  return census;
}

}  // namespace blocksparse::cpu
