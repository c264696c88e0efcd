#include "cpu/direct/channel_ranges.h"

#include <algorithm>
#include <utility>

namespace blocksparse::cpu {
namespace {

// Two cache lines of a pixel, and little enough that a range's results stay in the first-level cache.
constexpr int kRangeChannels = 32;
// With this many weights for each tap, half of that is better, since the weights too should stay in a cache.
constexpr int kHeavyRangeWeights = 768;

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

// Ranges end where no part straddles the cut, and after whole vectors of channels if such a cut comes soon.
std::vector<ChannelRange> make_ranges(const RowTiling& tiling, int32_t result_channels, int lanes) {
  std::vector<ChannelRange> ranges;
  int32_t first_channel = 0, end_channel = 0, channels_seen = 0;
  const RowTile* first = tiling.tiles.data();
  for (const RowTile& tile : tiling.tiles) {
    end_channel = std::max(end_channel, *std::max_element(tile.results, tile.results + tile.rows) + 1);
    channels_seen += tile.rows;
    if (&tile != &tiling.tiles.back() && !starts_part((&tile)[1])) continue;
    const int64_t weights = tile.first_weight + int64_t{tile.rows} * tile.feeds - first->first_weight;
    const int32_t width = end_channel - first_channel, least = kRangeChannels / (weights >= kHeavyRangeWeights ? 2 : 1);
    const bool good_cut = width >= 4 * least || (width >= least && width % lanes == 0);
    if (channels_seen < end_channel || !(good_cut || end_channel == result_channels)) continue;

    ChannelRange range{first_channel, width, {first, &tile + 1 - first}, first->first_weight, weights, {}, {}};
    for (const RowTile& member : range.tiles) {
      if (!starts_part(member)) continue;
      for (int32_t channel : tiling.feeds_of(member)) {
        range.sources.push_back({channel / lanes * lanes, 1u << channel % lanes});
      }
    }
    unite(range.sources);
    for (int32_t channel = first_channel; channel < end_channel; channel += lanes) {
      range.results.push_back({channel, (1u << std::min(lanes, end_channel - channel)) - 1});
    }
    ranges.push_back(std::move(range));
    first = &tile + 1;
    first_channel = end_channel;
  }
  return ranges;
}

Grouping make_grouping(const std::vector<ChannelRange>& ranges, int64_t group_count) {
  const auto work = [](const ChannelRange& range) { return double(range.weight_count + 4 * range.channel_count); };
  double total = 0, done = 0;
  for (const ChannelRange& range : ranges) total += work(range);

  Grouping grouping;
  int64_t last_number = -1;
  for (const ChannelRange& range : ranges) {
    const int64_t number = (done + work(range) / 2) * group_count / total;
    done += work(range);
    if (number != last_number) grouping.groups.push_back({int32_t(&range - ranges.data()), 0, {}, 0, 0});
    last_number = number;
    Group& group = grouping.groups.back();
    ++group.range_count;
    group.weight_count += range.weight_count;
    group.sources.insert(group.sources.end(), range.sources.begin(), range.sources.end());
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

RangeTiling::RangeTiling(const Request& request)
    : rows(request.rows), ranges(make_ranges(*rows, request.grid.result_channels, request.common.lanes)) {
  for (const ChannelRange& range : ranges) {
    widest_range = std::max(widest_range, range.channel_count);
    most_range_weights = std::max(most_range_weights, range.weight_count);
  }
  for (const RowTile& tile : rows->tiles) low_weight_count += tile.rows == kFoldedRows ? tile.rows * tile.feeds : 0;
  const int64_t range_count = ranges.size();
  for (int64_t count = 1; count < range_count; count *= 2) groupings.push_back(make_grouping(ranges, count));
  groupings.push_back(make_grouping(ranges, range_count));

  if (request.grid.forward) {
    updat_spans.resize(request.grid.items.size);
    for (const UpdatItem& span : request.plan.channels->updat) updat_spans[span.item].push_back(span);
  }
}

}  // namespace blocksparse::cpu
