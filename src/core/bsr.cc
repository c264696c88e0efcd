#include "core/bsr.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse {
namespace {

constexpr int kEdge = BsrMatrix::kEdge;

// The result channels of `grid`, eight to a block row.
std::vector<int32_t> list_channels(const ChannelGrid& grid, ChannelOrder order, bool skips_unconnected) {
  std::vector<int32_t> channels;
  const auto fill_row = [&] { channels.resize(round_up(channels.size(), kEdge), -1); };
  if (order == ChannelOrder::kNatural) {
    channels.resize(grid.result_channels);
    std::iota(channels.begin(), channels.end(), 0);
  } else {
    for (int32_t index : items_by_first_result(grid)) {
      const Item& item = grid.items[index];
      if (channels.size() % kEdge + item.result_count > kEdge) fill_row();
      if (skips_unconnected && item.link_count == 0) continue;
      for (int32_t channel : grid.results.slice(item.first_result, item.result_count)) channels.push_back(channel);
    }
  }
  fill_row();
  return channels;
}

// Where each of `count` channels is in a list.
std::vector<int32_t> places_in(const std::vector<int32_t>& channels, int32_t count) {
  std::vector<int32_t> places(count, -1);
  for (size_t place = 0; place < channels.size(); ++place) {
    if (channels[place] >= 0) places[channels[place]] = place;
  }
  return places;
}

// Calls visit(item, link, the source's place in the link's block, its channel, how often it has fed the item before).
template <typename Visit>
void for_each_feed(const ChannelGrid& grid, Visit visit) {
  std::vector<std::pair<const Item*, int32_t>> last_seen(grid.source_channels);
  for (const Item& item : grid.items) {
    for (const Link& link : grid.links.slice(item.first_link, item.link_count)) {
      const BlockView block = grid.view(link);
      for (int32_t source = 0; source < block.source_count; ++source) {
        const int32_t channel = grid.channels[block.first_source + source];
        auto& [seen_in, repeat] = last_seen[channel];
        repeat = std::exchange(seen_in, &item) == &item ? repeat + 1 : 0;
        visit(item, link, source, channel, repeat);
      }
    }
  }
}

template <typename T>
void sort_unique(std::vector<T>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace

std::shared_ptr<const BsrMatrix> BsrMatrix::of(const ChannelPlan& plan, bool forward, ChannelOrder order) {
  return plan.cache.get<BsrMatrix>({forward, static_cast<int>(order)}, plan, forward, order);
}

BsrMatrix::BsrMatrix(const ChannelPlan& plan, bool forward, ChannelOrder order)
    : row_channels(list_channels(forward ? plan.fprop : plan.bprop, order, false)),
      column_channels(list_channels(forward ? plan.bprop : plan.fprop, order, true)),
      column_masks(column_count()),
      row_starts{0},
      grid_(forward ? plan.fprop : plan.bprop) {
  const auto source_places = places_in(column_channels, grid_.source_channels);
  const auto result_places = places_in(row_channels, grid_.result_channels);
  using Keys = std::vector<int64_t>;  // a column, above the number of its repeat
  std::vector<Keys> keys_of_item(grid_.items.size), keys_of_row(row_count());
  for_each_feed(grid_, [&](const Item& item, const Link&, int32_t, int32_t channel, int32_t repeat) {
    const int64_t column = source_places[channel] / kEdge, key = column << 32 | repeat;
    column_masks[column] |= 1 << source_places[channel] % kEdge;
    Keys& keys = keys_of_item[&item - grid_.items.rows];
    if (keys.empty() || keys.back() != key) keys.push_back(key);
  });
  for (const Item& item : grid_.items) {
    Keys keys = std::move(keys_of_item[&item - grid_.items.rows]);
    sort_unique(keys);
    int32_t last_row = -1;
    for (int32_t channel : grid_.results.slice(item.first_result, item.result_count)) {
      const int32_t row = result_places[channel] / kEdge;
      if (std::exchange(last_row, row) != row)
        keys_of_row[row].insert(keys_of_row[row].end(), keys.begin(), keys.end());
    }
  }
  for (Keys& keys : keys_of_row) {
    sort_unique(keys);
    for (int64_t key : keys) columns.push_back(key >> 32);
    row_starts.push_back(columns.size());
  }
}

std::vector<int32_t> BsrMatrix::pairs() const {
  const auto source_places = places_in(column_channels, grid_.source_channels);
  const auto result_places = places_in(row_channels, grid_.result_channels);
  std::vector<int32_t> entries(columns.size() * kBlockEntries, -1);
  for_each_feed(grid_, [&](const Item& item, const Link& link, int32_t source, int32_t channel, int32_t repeat) {
    const BlockView view = grid_.view(link);
    const int32_t source_place = source_places[channel];
    int64_t row = -1, block = 0;
    for (int32_t lane = 0; lane < item.result_count; ++lane) {
      const int32_t place = result_places[grid_.results[item.first_result + lane]];
      if (std::exchange(row, place / kEdge) != place / kEdge) {
        const Table<int32_t> listed = columns_of(row);
        block = std::lower_bound(listed.begin(), listed.end(), source_place / kEdge) - columns.data() + repeat;
      }
      entries[(block * kEdge + source_place % kEdge) * kEdge + place % kEdge] =
          view.first_pair + source * view.source_step + grid_.places[link.first_place + lane] * view.result_step;
    }
  });
  return entries;
}

}  // namespace blocksparse
