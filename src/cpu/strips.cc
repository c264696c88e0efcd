#include "cpu/strips.h"

#include <set>
#include <utility>

#include "cpu/choose.h"

namespace blocksparse::cpu {

bool has_paired_feeds(const Strip& strip) {
  if (strip.feeds % 2) return false;
  for (const int32_t* pair = strip.feed_channels; pair != strip.feed_channels + strip.feeds; pair += 2) {
    if (pair[0] % 2 || pair[1] != pair[0] + 1) return false;
  }
  return true;
}

StripTiling::StripTiling(const ChannelGrid& grid, std::shared_ptr<const ChannelTiling> register_tiles,
                         const Kernels& kernels, bool for_patches)
    : tiling(std::move(register_tiles)), lanes(kernels.lanes) {
  if (for_patches) {
    find_wide(kernels.patches.strip_vectors * lanes);
    fold();
    for (int64_t length : part_lengths(2 * strips.size(), 1, kMaxIndex)) {
      if (strips.empty()) break;
      StripGrouping grouping = group(double(weight_count) * length / (2 * strips.size()));
      if (groupings.empty() || grouping.groups.size() > groupings.back().groups.size()) {
        groupings.push_back(std::move(grouping));
      }
    }
    return;
  }
  is_diagonal = kernels.in_place.diagonal.multiply && find_diagonal(grid);
  has_dot_products = !is_diagonal && kernels.in_place.multiply_pairs && has_bfloat16_dot_products();
  if (!is_diagonal && (kernels.in_place.wide.multiply || has_dot_products))
    find_wide(kernels.in_place.wide_vectors * lanes);
  // Merged weights are sums, which bfloat16 would round.
  const auto takes_pairs = [](const Strip& strip) { return has_paired_feeds(strip) && !strip.merged_feeds; };
  if (has_dot_products && !std::all_of(strips.begin(), strips.end(), takes_pairs)) strips.clear();
}

void StripTiling::add(Strip strip) {
  strip.first_weight = weight_count;
  weight_count += weights_of(strip);
  strips.push_back(strip);
}

void StripTiling::fold() {
  const auto is_half = [&](const Strip& strip) { return strip.channel_count == lanes / 2 && has_paired_feeds(strip); };
  if (!std::all_of(strips.begin(), strips.end(), is_half)) return;
  // A folded strip stores one run of channels, so a half whose neighbour is not the next strip stays alone.
  for (const Strip& strip : std::exchange(strips, {})) {
    if (halves.size() % 2 && strip.first_channel != halves.back().first_channel + lanes / 2) halves.push_back({});
    halves.push_back(strip);
  }
  if (halves.size() % 2) halves.push_back({});
  paired_feeds_.reserve(weight_count / lanes / 2);  // strips point into it
  weight_count = 0;
  for (size_t first = 0; first < halves.size(); first += 2) {
    Strip folded{halves[first].first_channel, 0, 0, paired_feeds_.data() + paired_feeds_.size(), 0, 0, 0, nullptr};
    for (const Strip& half : {halves[first], halves[first + 1]}) {
      for (int32_t feed = 0; feed < half.feeds; feed += 2) paired_feeds_.push_back(half.feed_channels[feed]);
      folded.channel_count += half.channel_count, folded.feeds += half.feeds / 2;
    }
    add(folded);
  }
}

// A group that has its share goes on, up to twice that, while strips need no further sources.
StripGrouping StripTiling::group(int64_t least_weights) const {
  StripGrouping grouping;
  for (size_t next = 0; next < strips.size();) {
    const size_t first = next;
    std::set<int32_t> windows;
    int64_t weights = 0;
    for (; next < strips.size(); weights += weights_of(strips[next++])) {
      const Table<int32_t> channels{strips[next].feed_channels, strips[next].feeds};
      const auto is_held = [&](int32_t channel) { return windows.count(channel / lanes); };
      if (next > first && weights >= least_weights &&
          (weights >= 2 * least_weights || !std::all_of(channels.begin(), channels.end(), is_held)))
        break;
      int32_t last = -1;
      for (int32_t channel : channels) {
        if (channel / lanes != last) windows.insert(last = channel / lanes);
      }
    }
    grouping.groups.push_back({int32_t(first), int32_t(next - first), {windows.begin(), windows.end()}});
    grouping.window_count += windows.size();
    grouping.most_windows = std::max<int64_t>(grouping.most_windows, windows.size());
    grouping.most_weights = std::max(grouping.most_weights, weights);
  }
  return grouping;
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
    add({first, lanes, group, nullptr, 0, 0, 0, nullptr});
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
    if (!last || last->item != tile.item || last->channel_count + tile.rows > most_channels ||
        tile.results[0] != last->first_channel + last->channel_count) {
      last = &found.emplace_back(Strip{tile.results[0], 0, tile.feeds, tiling->feed_channels.data() + tile.first_feed,
                                       0, tile.item, tile.first_row, tile.merged_feeds});
    }
    last->channel_count += tile.rows;
  }
  for (const Strip& strip : found) add(strip);
}

}  // namespace blocksparse::cpu
