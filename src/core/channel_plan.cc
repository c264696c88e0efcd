// Validation of the channel tables, in time and memory proportional to their size.
#include <map>

#include "core/plan.h"

namespace blocksparse {
namespace {

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

void check_blocks(const Sizes& sizes, Table<Block> blocks, Table<int32_t> channels) {
  int64_t next_channel = 0, next_pair = 0;
  for (int64_t row = 0; row < blocks.size; ++row) {
    const Block& block = blocks[row];
    const int64_t count = int64_t{block.input_count} + block.output_count;
    require_intact(block.first_channel == next_channel && block.first_pair == next_pair && block.input_count > 0 &&
                       block.output_count > 0 && next_channel + count <= channels.size,
                   "block_lut row ", row, " does not follow the row before it within ck_lut");
    for (int64_t i = 0; i < count; ++i, ++next_channel) {
      const int32_t limit = i < block.input_count ? sizes.in_channels : sizes.out_channels;
      require_intact(within(channels[next_channel], 0, limit - 1), "ck_lut row ", next_channel, " holds channel ",
                     channels[next_channel], " of ", limit);
    }
    next_pair += int64_t{block.input_count} * block.output_count;
  }
  require_intact(next_channel == channels.size && next_pair == sizes.pairs, "block_lut holds ", next_pair,
                 " pairs, expected ", sizes.pairs);
}

// Checks an item's links, and claims the result lists of their blocks.
void check_links(const std::string& name, const ChannelGrid& grid, const Item& item, Coverage& listed) {
  int64_t next_feed = 0;
  for (int64_t row = item.first_link; row < item.first_link + item.link_count; ++row) {
    const Link& link = grid.links[row];
    require_intact(within(link.block, 0, grid.blocks.size - 1) && link.first_feed == next_feed &&
                       within(link.first_place, 0, grid.places.size - item.result_count),
                   name.c_str(), "_links row ", row, " is out of range");
    const BlockView block = grid.view(link);
    const int64_t first_result = block.first_source + (grid.forward ? block.source_count : -block.result_count);
    for (int32_t place : grid.places.slice(link.first_place, item.result_count)) {
      require_intact(within(place, 0, block.result_count - 1), name.c_str(), "_places holds ", place, " of ",
                     block.result_count);
      listed.claim(first_result + place);
    }
    next_feed += block.source_count;
  }
  require_intact(next_feed == item.feed_count, name.c_str(), "_grid gives ", item.feed_count,
                 " feeds to an item whose links hold ", next_feed);
}

ChannelGrid read_grid(const Directory& directory, const Sizes& sizes, bool forward) {
  const std::string name = forward ? "fprop" : "bprop";
  const int base = forward ? kFpropBase : kBpropBase;
  const ChannelGrid grid{forward,
                         forward ? sizes.in_channels : sizes.out_channels,
                         forward ? sizes.out_channels : sizes.in_channels,
                         directory.table<Block>("block_lut", kBlockLut),
                         directory.table<int32_t>("ck_lut", kCkLut),
                         directory.table<Item>(name + "_grid", base + kGrid),
                         directory.table<int32_t>(name + "_results", base + kResults),
                         directory.table<Link>(name + "_links", base + kLinks),
                         directory.table<int32_t>(name + "_places", base + kPlaces)};
  if (forward) check_blocks(sizes, grid.blocks, grid.channels);

  Coverage owned(name + "_results", grid.result_channels), listed(name + "_places", grid.channels.size);
  for (int64_t row = 0; row < grid.items.size; ++row) {
    const Item& item = grid.items[row];
    require_intact(within(item.result_count, 1, item.lanes) && item.lanes <= kTileChannels &&
                       (item.lanes & (item.lanes - 1)) == 0 &&
                       within(item.first_result, 0, grid.results.size - item.result_count) && item.link_count >= 0 &&
                       within(item.first_link, 0, grid.links.size - item.link_count),
                   name.c_str(), "_grid row ", row, " is out of range");
    for (int32_t channel : grid.results.slice(item.first_result, item.result_count)) owned.claim(channel);
    check_links(name, grid, item, listed);
  }
  for (int32_t index = 0; index < grid.blocks.size; ++index) {  // the rest of ck_lut is sources
    const BlockView block = grid.view({index, 0, 0});
    for (int32_t source = 0; source < block.source_count; ++source) listed.claim(block.first_source + source);
  }
  owned.finish();
  listed.finish();
  return grid;
}

void check_updat(Table<UpdatItem> updat, const ChannelGrid& fprop) {
  std::vector<int64_t> next_feed(fprop.items.size);
  for (int64_t row = 0; row < updat.size; ++row) {
    const UpdatItem& span = updat[row];
    require_intact(within(span.item, 0, fprop.items.size - 1), "updat_grid row ", row, " is out of range");
    const Item& item = fprop.items[span.item];
    const int64_t end = next_feed[span.item] + span.feed_count;
    require_intact(span.first_feed == next_feed[span.item] && within(span.feed_count, 1, kTileFeeds) &&
                       within(span.link_count, 1, span.feed_count) &&
                       within(span.first_link, item.first_link, item.first_link + item.link_count - span.link_count),
                   "updat_grid row ", row, " does not continue its item");
    const Link &first = fprop.links[span.first_link], &last = fprop.links[span.first_link + span.link_count - 1];
    require_intact(within(span.first_feed - first.first_feed, 0, fprop.view(first).source_count - 1) &&
                       within(end - last.first_feed, 1, fprop.view(last).source_count),
                   "updat_grid row ", row, " names links that do not hold its feeds");
    next_feed[span.item] = end;
  }
  for (int64_t item = 0; item < fprop.items.size; ++item) {
    require_intact(next_feed[item] == fprop.items[item].feed_count, "updat_grid does not cover item ", item);
  }
}

}  // namespace

Sizes read_sizes(const Directory& directory) {
  const auto [start, rows] = directory.find("sizes", kSizes, sizeof(Sizes));
  require_intact(rows == 1, "sizes must have one row, got ", rows);
  Sizes sizes;
  std::memcpy(&sizes, start, sizeof sizes);
  require_range("damaged plan: in_channels", sizes.in_channels, 1, kMaxChannels);
  require_range("damaged plan: out_channels", sizes.out_channels, 1, kMaxChannels);
  require_range("damaged plan: pairs", sizes.pairs, 1, kMaxWeights);
  return sizes;
}

ChannelPlan::ChannelPlan(std::string_view bytes)
    : store(bytes),
      sizes(read_sizes(store.directory())),
      fprop(read_grid(store.directory(), sizes, true)),
      bprop(read_grid(store.directory(), sizes, false)),
      updat(store.directory().table<UpdatItem>("updat_grid", kUpdatGrid)) {
  check_updat(updat, fprop);
}

std::shared_ptr<const ChannelPlan> ChannelPlan::shared(std::string_view bytes) {
  struct Registry {
    std::mutex mutex;
    std::multimap<size_t, std::weak_ptr<const ChannelPlan>> by_hash;
    size_t sweep_at = 0;
  };
  static Registry& registry = *new Registry;  // never destroyed: other threads may outlive static destructors

  Directory(bytes.data(), bytes.size());
  const size_t hash = std::hash<std::string_view>{}(bytes);
  const std::lock_guard<std::mutex> lock(registry.mutex);
  auto& plans = registry.by_hash;
  for (auto [entry, end] = plans.equal_range(hash); entry != end; ++entry) {
    if (auto plan = entry->second.lock(); plan && plan->store.bytes() == bytes) return plan;
  }
  if (plans.size() >= registry.sweep_at) {
    for (auto entry = plans.begin(); entry != plans.end();)
      entry = entry->second.expired() ? plans.erase(entry) : ++entry;
    registry.sweep_at = 2 * plans.size() + 16;
  }
  auto plan = std::make_shared<const ChannelPlan>(bytes);
  plans.emplace(hash, plan);
  return plan;
}

}  // namespace blocksparse
