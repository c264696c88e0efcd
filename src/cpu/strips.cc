#include "cpu/strips.h"

namespace blocksparse::cpu {

StripTiling::StripTiling(const ChannelGrid& grid, std::shared_ptr<const ChannelTiling> register_tiles,
                         const Kernels& kernels)
    : tiling(std::move(register_tiles)), lanes(kernels.lanes) {
  is_diagonal = kernels.in_place.diagonal.multiply && find_diagonal(grid);
  if (!is_diagonal && kernels.in_place.wide.multiply) find_wide(kernels.in_place.wide_vectors * lanes);
}

void StripTiling::add(Strip strip) {
  strip.first_weight = weight_count;
  weight_count += weights_of(strip);
  strips.push_back(strip);
}

bool StripTiling::find_diagonal(const ChannelGrid& grid) {
  const int32_t channels = grid.result_channels, group = grid.items[0].feed_count;
  if (channels != grid.source_channels || channels < lanes || group == 0 || lanes % group || channels % group)
    return false;

  std::vector<int32_t> by_source(int64_t{channels} * group, -1);  // [source][turn]
  for (const Item& item : grid.items) {
    if (item.feed_count != group) return false;
    for (const Link& link : grid.links.slice(item.first_link, item.link_count)) {
      const BlockView block = grid.view(link);
      for (int32_t place = 0; place < block.source_count; ++place) {
        const int32_t source = grid.channels[block.first_source + place];
        for (int32_t lane = 0; lane < item.result_count; ++lane) {
          const int32_t turn = source ^ grid.results[item.first_result + lane];
          if (turn >= group || by_source[source * group + turn] >= 0) return false;
          by_source[source * group + turn] =
              block.first_pair + place * block.source_step + grid.places[link.first_place + lane] * block.result_step;
        }
      }
    }
  }
  // A last strip that would be short overlaps the one before, and computes the same values again.
  for (int32_t next = 0; next < channels; next += lanes) {
    const int32_t first = std::min(next, channels - lanes);
    add({first, lanes, group, nullptr, 0});
    for (int32_t i = 0; i < group * lanes; ++i) pairs.push_back(by_source[(first + i % lanes) * group + i / lanes]);
  }
  return true;
}

void StripTiling::find_wide(int32_t most_channels) {
  for (const Tile& tile : tiling->tiles) {
    for (int32_t row = 1; row < tile.rows; ++row) {
      if (tile.results[row] != tile.results[0] + row) return;
    }
  }
  std::vector<Strip> found;
  for (const Tile& tile : tiling->tiles) {
    Strip* last = found.empty() ? nullptr : &found.back();
    if (!last || tiles.back()[0].item != tile.item || last->channel_count + tile.rows > most_channels ||
        tile.results[0] != last->first_channel + last->channel_count) {
      last =
          &found.emplace_back(Strip{tile.results[0], 0, tile.feeds, tiling->feed_channels.data() + tile.first_feed, 0});
      tiles.emplace_back();
    }
    last->channel_count += tile.rows;
    tiles.back().push_back(tile);
  }
  for (const Strip& strip : found) add(strip);
}

}  // namespace blocksparse::cpu
