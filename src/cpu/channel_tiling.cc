#include "cpu/channel_tiling.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"

namespace blocksparse::cpu {
namespace {

// Two cache lines of a pixel, and little enough that a panel's results stay in the first-level cache.
constexpr int kPanelChannels = 32;
// With this many weights for each tap, half of that is better, since the weights too should stay in a cache.
constexpr int kHeavyPanelWeights = 768;

// Sorts windows and joins those that start at the same channel.
void unite(std::vector<ChannelWindow>& windows) {
  std::sort(windows.begin(), windows.end(), [](auto a, auto b) { return a.first_channel < b.first_channel; });
  std::vector<ChannelWindow> united;
  for (const ChannelWindow& window : windows) {
    if (united.empty() || united.back().first_channel != window.first_channel) united.push_back(window);
    united.back().mask |= window.mask;
  }
  windows = std::move(united);
}

// Cuts a part into tiles. A channel that several links hold becomes one feed, whose weights are added when packed.
void add_part(ChannelTiling& tiling, const ChannelGrid& grid, int32_t index, int32_t first_row, int tile_rows,
              std::vector<int64_t>& last_feed_of_channel) {
  const Item& item = grid.items[index];
  const int64_t first_feed = tiling.feed_channels.size(), first_merged = tiling.merged_feeds.size();
  for (const Link& link : grid.links.slice(item.first_link, item.link_count)) {
    const BlockView block = grid.view(link);
    for (int32_t channel : grid.channels.slice(block.first_source, block.source_count)) {
      int64_t& feed = last_feed_of_channel[channel];
      if (feed < first_feed) {
        feed = tiling.feed_channels.size();
        tiling.feed_channels.push_back(channel);
      }
      tiling.merged_feeds.push_back(feed - first_feed);
    }
  }
  const int32_t feeds = tiling.feed_channels.size() - first_feed;
  if (feeds == item.feed_count) tiling.merged_feeds.resize(first_merged);
  const int32_t* merged = feeds == item.feed_count ? nullptr : &tiling.merged_feeds[first_merged];
  const int32_t end = std::min<int32_t>(item.result_count, first_row + kPartRows);
  for (int32_t row = first_row; row < end; row += tile_rows) {
    const int32_t rows = std::min(tile_rows, end - row);
    tiling.tiles.push_back({index, row, rows, feeds, first_feed, 0, &grid.results[item.first_result + row], merged});
    tiling.most_tile_weights = std::max(tiling.most_tile_weights, int64_t{rows} * feeds);
    tiling.weight_count += int64_t{rows} * feeds;
  }
}

// Panels end where no part straddles the cut, and after whole vectors of channels if such a cut comes soon.
void add_panels(ChannelTiling& tiling, int32_t result_channels, int lanes) {
  int32_t first_channel = 0, end_channel = 0, channels_seen = 0;
  int64_t first_weight = 0, weights = 0;
  const Tile* first = tiling.tiles.data();
  for (Tile& tile : tiling.tiles) {
    end_channel = std::max(end_channel, *std::max_element(tile.results, tile.results + tile.rows) + 1);
    channels_seen += tile.rows;
    tile.first_weight = weights;
    weights += int64_t{tile.rows} * tile.feeds;
    if (&tile != &tiling.tiles.back() && !starts_part((&tile)[1])) continue;
    const int32_t width = end_channel - first_channel, least = kPanelChannels / (weights >= kHeavyPanelWeights ? 2 : 1);
    const bool good_cut = width >= 4 * least || (width >= least && width % lanes == 0);
    if (channels_seen < end_channel || !(good_cut || end_channel == result_channels)) continue;

    Panel panel{first_channel, width, {first, &tile + 1 - first}, first_weight, weights, {}, {}};
    tiling.most_panel_weights = std::max(tiling.most_panel_weights, weights);
    first_weight += std::exchange(weights, 0);
    for (const Tile& member : panel.tiles) {
      if (!starts_part(member)) continue;
      for (int32_t channel : table_of(tiling.feed_channels).slice(member.first_feed, member.feeds)) {
        panel.sources.push_back({channel / lanes * lanes, 1u << channel % lanes});
      }
    }
    unite(panel.sources);
    for (int32_t channel = first_channel; channel < end_channel; channel += lanes) {
      panel.results.push_back({channel, (1u << std::min(lanes, end_channel - channel)) - 1});
    }
    tiling.widest_panel = std::max(tiling.widest_panel, width);
    tiling.panels.push_back(std::move(panel));
    first = &tile + 1;
    first_channel = end_channel;
  }
}

Grouping make_grouping(const std::vector<Panel>& panels, int64_t group_count) {
  const auto work = [](const Panel& panel) { return double(panel.weight_count + 4 * panel.channel_count); };
  double total = 0, done = 0;
  for (const Panel& panel : panels) total += work(panel);

  Grouping grouping;
  int64_t last_share = -1;
  for (const Panel& panel : panels) {
    const int64_t share = (done + work(panel) / 2) * group_count / total;
    done += work(panel);
    if (share != last_share) grouping.groups.push_back({int32_t(&panel - panels.data()), 0, {}, 0, 0});
    last_share = share;
    Group& group = grouping.groups.back();
    ++group.panel_count;
    group.weight_count += panel.weight_count;

    group.sources.insert(group.sources.end(), panel.sources.begin(), panel.sources.end());
  }
  for (Group& group : grouping.groups) {
    unite(group.sources);
    for (const ChannelWindow& window : group.sources) group.source_count += __builtin_popcount(window.mask);
    grouping.source_count += group.source_count;
    grouping.window_count += group.sources.size();
    grouping.most_sources = std::max(grouping.most_sources, group.source_count);
    grouping.most_weights = std::max(grouping.most_weights, group.weight_count);
  }
  return grouping;
}

}  // namespace

ChannelTiling::ChannelTiling(const ChannelPlan& plan, const ChannelGrid& grid, const Kernels& kernels) {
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
  for (const auto& [head, item, row] : parts) add_part(*this, grid, item, row, kernels.tile_rows, last_feed_of_channel);
  add_panels(*this, grid.result_channels, kernels.lanes);

  const int64_t panel_count = panels.size();
  for (int64_t count = 1; count < panel_count; count *= 2) groupings.push_back(make_grouping(panels, count));
  groupings.push_back(make_grouping(panels, panel_count));

  if (grid.forward) {
    updat_spans.resize(grid.items.size);
    for (const UpdatItem& span : plan.updat) updat_spans[span.item].push_back(span);
  }
}

}  // namespace blocksparse::cpu
