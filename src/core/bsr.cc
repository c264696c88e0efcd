#include "core/bsr.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse {
namespace {

constexpr int kEdge = BsrMatrix::kEdge;

// For a plan of release 0.1.0, which lacks the sorted order. Its items are pieces of the classes that the planner
// sorts.
std::vector<int32_t> channels_by_item(const ChannelGrid& grid) {
  std::vector<Item> items(grid.items.begin(), grid.items.end());
  const auto rank = [&](const Item& item) { return std::pair(item.link_count == 0, grid.results[item.first_result]); };
  std::sort(items.begin(), items.end(), [&](const Item& a, const Item& b) { return rank(a) < rank(b); });
  std::vector<int32_t> channels;
  const auto fill_row = [&] { channels.resize(round_up(channels.size(), kEdge), -1); };
  for (const Item& item : items) {
    if (channels.size() % kEdge + item.result_count > kEdge) fill_row();
    for (int32_t channel : grid.results.slice(item.first_result, item.result_count)) channels.push_back(channel);
  }
  fill_row();
  return channels;
}

// The inputs or the outputs, eight to a block row or column.
std::vector<int32_t> list_channels(const ChannelPlan& plan, bool of_inputs, ChannelOrder order) {
  const int64_t count = of_inputs ? plan.sizes.in_channels : plan.sizes.out_channels;
  if (order == ChannelOrder::kNatural) {
    std::vector<int32_t> channels(round_up(count, kEdge), -1);
    std::iota(channels.begin(), channels.begin() + count, 0);
    return channels;
  }
  const char* name = of_inputs ? "sorted_inputs" : "sorted_outputs";
  const int number = of_inputs ? kSortedInputs : kSortedOutputs;
  if (!plan.store.directory().has(number)) return channels_by_item(of_inputs ? plan.bprop : plan.fprop);
  const auto places = plan.store.directory().table<int32_t>(name, number);
  require_intact(places.size == count, name, " has ", places.size, " rows for ", count, " channels");
  Coverage taken(name, count * kEdge);
  for (int32_t place : places) taken.claim(place);
  std::vector<int32_t> channels(round_up(*std::max_element(places.begin(), places.end()) + 1, kEdge), -1);
  for (int32_t channel = 0; channel < count; ++channel) channels[places[channel]] = channel;
  return channels;
}

// Where each of `count` channels is in a list.
std::vector<int32_t> places_in(const std::vector<int32_t>& channels, int32_t count) {
  std::vector<int32_t> places(count);
  for (size_t place = 0; place < channels.size(); ++place) {
    if (channels[place] >= 0) places[channels[place]] = place;
  }
  return places;
}

// One source of one of an item's links.
struct Feed {
  const Link& link;
  int32_t source;  // in the list of the link's block
  int32_t channel;
  int32_t repeat;  // how often the channel has fed the item before
};

// Walks the feeds of one item after another.
class FeedWalk {
 public:
  explicit FeedWalk(const ChannelGrid& grid) : grid_(grid), last_seen_(grid.source_channels) {}

  template <typename Visit>
  void visit(const Item& item, Visit body) {
    for (const Link& link : grid_.links.slice(item.first_link, item.link_count)) {
      const BlockView block = grid_.view(link);
      for (int32_t source = 0; source < block.source_count; ++source) {
        const int32_t channel = grid_.channels[block.first_source + source];
        auto& [seen_in, repeat] = last_seen_[channel];
        repeat = std::exchange(seen_in, &item) == &item ? repeat + 1 : 0;
        body(Feed{link, source, channel, repeat});
      }
    }
  }

 private:
  const ChannelGrid& grid_;
  std::vector<std::pair<const Item*, int32_t>> last_seen_;
};

}  // namespace

std::shared_ptr<const BsrMatrix> BsrMatrix::of(const ChannelPlan& plan, bool forward, ChannelOrder order) {
  return plan.cache.get<BsrMatrix>({forward, static_cast<int>(order)}, plan, forward, order);
}

BsrMatrix::BsrMatrix(const ChannelPlan& plan, bool forward, ChannelOrder order)
    : row_channels(list_channels(plan, !forward, order)),
      column_channels(list_channels(plan, forward, order)),
      column_masks(column_count()),
      row_starts{0},
      grid_(forward ? plan.fprop : plan.bprop) {
  const auto source_places = places_in(column_channels, grid_.source_channels);
  for (int32_t index = 0; index < grid_.blocks.size; ++index) {
    const BlockView block = grid_.view({index, 0, 0});
    for (int32_t channel : grid_.channels.slice(block.first_source, block.source_count)) {
      column_masks[source_places[channel] / kEdge] |= 1 << source_places[channel] % kEdge;
    }
  }
  const bool is_sorted = order == ChannelOrder::kSorted;
  const int number = (forward ? kFpropBase : kBpropBase) + (is_sorted ? kSortedGroups : kBsrGroups);
  if (plan.store.directory().has(number)) {
    read_rows(plan, join(forward ? "fprop" : "bprop", is_sorted ? "_sorted" : "_bsr"), number);
  } else {
    derive_rows();
  }
}

// Calls visit(row, the columns that it needs for one item) for each row of each item. As in `columns`, they ascend and
// may repeat, so the standard library's algorithms on sorted ranges compare and merge them rightly.
template <typename Visit>
void BsrMatrix::for_each_need(Visit visit) const {
  const auto source_places = places_in(column_channels, grid_.source_channels);
  const auto result_places = places_in(row_channels, grid_.result_channels);
  FeedWalk feeds(grid_);
  std::vector<int32_t> needed, listed(column_count());
  for (const Item& item : grid_.items) {
    feeds.visit(item, [&](const Feed& feed) {
      const int32_t column = source_places[feed.channel] / kEdge;
      if (listed[column] > feed.repeat) return;
      ++listed[column];
      needed.push_back(column);
    });
    std::sort(needed.begin(), needed.end());
    int32_t row = -1;
    for (int32_t channel : grid_.results.slice(item.first_result, item.result_count)) {
      if (std::exchange(row, result_places[channel] / kEdge) != result_places[channel] / kEdge) visit(row, needed);
    }
    for (int32_t column : needed) listed[column] = 0;
    needed.clear();
  }
}

void BsrMatrix::read_rows(const ChannelPlan& plan, const std::string& name, int number) {
  static_assert(kBsrColumns == kBsrGroups + 1 && kSortedColumns == kSortedGroups + 1);
  const Directory directory = plan.store.directory();
  const auto groups = directory.table<BsrGroup>(name + "_groups", number);
  const auto lists = directory.table<int32_t>(name + "_columns", number + 1);

  Coverage rows(name + "_groups", row_count());
  row_groups.resize(row_count());
  int64_t blocks = 0;
  for (int32_t index = 0; index < groups.size; ++index) {
    const BsrGroup& group = groups[index];
    blocks += int64_t{group.row_count} * group.column_count;
    // A block holds at least one pair, which bounds the time and the memory that damaged tables can take.
    require_intact(group.row_count > 0 && group.first_column >= 0 && group.column_count >= 0 &&
                       group.column_count <= lists.size - group.first_column && blocks <= plan.sizes.pairs,
                   name.c_str(), "_groups row ", index, " is out of range");
    for (int64_t row = group.first_row; row < int64_t{group.first_row} + group.row_count; ++row) {
      rows.claim(row);
      row_groups[row] = index;
    }
    const Table<int32_t> list = lists.slice(group.first_column, group.column_count);
    require_intact(list.size == 0 || (std::is_sorted(list.begin(), list.end()) && list[0] >= 0 &&
                                      list[list.size - 1] < column_count()),
                   name.c_str(), "_columns is out of range or out of order from row ", group.first_column, " on");
  }
  rows.finish();

  for (int32_t index : row_groups) add_row(lists.slice(groups[index].first_column, groups[index].column_count));
  for_each_need([&](int32_t row, const std::vector<int32_t>& needed) {
    const Table<int32_t> own = columns_of(row);
    require_intact(std::includes(own.begin(), own.end(), needed.begin(), needed.end()), name.c_str(),
                   "_columns lacks a block that block row ", row, " needs");
  });
}

// The SavedModels of release 0.1.0 hold no BSR tables, and run where there is no Python to make them. This gives them
// the planner's blocks, though the groups are not in z-order. It also serves a map whose matrix the planner left out
// for its size.
void BsrMatrix::derive_rows() {
  std::vector<std::vector<int32_t>> lists(row_count());
  for_each_need([&](int32_t row, const std::vector<int32_t>& needed) {
    const std::vector<int32_t> earlier = std::exchange(lists[row], {});
    std::set_union(earlier.begin(), earlier.end(), needed.begin(), needed.end(), std::back_inserter(lists[row]));
  });
  for (int32_t row = 0; row < row_count(); ++row) {
    add_row(table_of(lists[row]));
    row_groups.push_back(row == 0 ? 0 : row_groups.back() + (lists[row] != lists[row - 1]));
  }
}

void BsrMatrix::add_row(Table<int32_t> list) {
  columns.insert(columns.end(), list.begin(), list.end());
  row_starts.push_back(columns.size());
}

std::vector<int32_t> BsrMatrix::pairs() const {
  const auto source_places = places_in(column_channels, grid_.source_channels);
  const auto result_places = places_in(row_channels, grid_.result_channels);
  std::vector<int32_t> entries(columns.size() * kBlockEntries, -1);
  FeedWalk feeds(grid_);
  for (const Item& item : grid_.items) {
    feeds.visit(item, [&](const Feed& feed) {
      const BlockView view = grid_.view(feed.link);
      const int32_t source_place = source_places[feed.channel];
      int64_t row = -1, block = 0;
      for (int32_t lane = 0; lane < item.result_count; ++lane) {
        const int32_t place = result_places[grid_.results[item.first_result + lane]];
        if (std::exchange(row, place / kEdge) != place / kEdge) {
          const Table<int32_t> listed = columns_of(row);
          block = std::lower_bound(listed.begin(), listed.end(), source_place / kEdge) - columns.data() + feed.repeat;
        }
        entries[(block * kEdge + source_place % kEdge) * kEdge + place % kEdge] =
            view.first_pair + feed.source * view.source_step +
            grid_.places[feed.link.first_place + lane] * view.result_step;
      }
    });
  }
  return entries;
}

}  // namespace blocksparse
