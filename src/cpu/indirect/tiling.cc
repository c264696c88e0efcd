#include "cpu/indirect/tiling.h"

#include <algorithm>

#include "cpu/indirect/kernels.h"

namespace blocksparse::cpu {

IndirectTiling::IndirectTiling(const Request& request) : VectorTiling(request.rows, request.common.lanes) {
  is_diagonal = request.kernels<DiagonalKernels>().products.multiply && add_diagonal_tiles(request.grid);
  const WideKernels& wide = request.kernels<WideKernels>();
  if (is_diagonal || !wide.products.multiply) return;
  add_wide_tiles(wide.most_vectors);
  has_dot_products = wide.pair_weights;
  const auto folds = [&](const VectorTile& tile) {
    return vectors_of(tile) == 1 && has_runs_of_feeds(tile, wide.fold);
  };
  if (std::all_of(tiles.begin(), tiles.end(), folds)) fold = wide.fold;
  const int32_t length = request.grid.source_channels == kColours ? kColours : kRunFeeds;
  const auto takes_runs = [&](const VectorTile& tile) {
    return tile.channel_count == wide.most_vectors * lanes && has_runs_of_feeds(tile, length);
  };
  if (!has_dot_products && std::all_of(tiles.begin(), tiles.end(), takes_runs)) run = length;
  // Merged weights are sums, which bfloat16 would round.
  const auto takes_pairs = [](const VectorTile& tile) { return has_runs_of_feeds(tile, 2) && !tile.merged_feeds; };
  if (has_dot_products && !(has_bfloat16_dot_products() && std::all_of(tiles.begin(), tiles.end(), takes_pairs))) {
    tiles.clear();
  }
}

bool IndirectTiling::add_diagonal_tiles(const ChannelGrid& grid) {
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
  for (int32_t next = 0; next < channels; next += lanes) {
    const int32_t first = std::min(next, channels - lanes);
    add({first, lanes, group, nullptr, 0, 0, 0, nullptr});
    for (int32_t i = 0; i < group * lanes; ++i) pairs.push_back(by_source[(first + i % lanes) * group + i / lanes]);
  }
  return true;
}

std::string IndirectTiling::describe() const {
  Census kinds = census(is_diagonal        ? "diagonal tiles"
                        : has_dot_products ? "wide tiles of dot products"
                        : fold > 1         ? "folded wide tiles"
                        : run              ? "wide tiles of runs"
                                           : "wide tiles");
  kinds.count("overlapping", has_overlap());
  return kinds.text();
}

}  // namespace blocksparse::cpu
