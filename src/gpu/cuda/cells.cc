#include "gpu/cuda/cells.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"

namespace blocksparse::cuda {
namespace {

// Appends the result channels of `grid` to `channels` as octets, and notes where each went.
std::vector<Octet> make_octets(const ChannelGrid& grid, Order order, const std::vector<bool>& is_used,
                               std::vector<int32_t>& channels, std::vector<int32_t>& places) {
  const size_t first = channels.size();
  const auto fill_octet = [&] { channels.resize(round_up(channels.size(), 8), -1); };
  if (order == Order::kNatural) {
    channels.resize(first + grid.result_channels);
    std::iota(channels.begin() + first, channels.end(), 0);
  } else {
    for (int32_t index : items_by_first_result(grid)) {
      const Item& item = grid.items[index];
      if (item.result_count > 8 || channels.size() % 8 + item.result_count > 8) fill_octet();
      for (int32_t channel : grid.results.slice(item.first_result, item.result_count)) {
        if (is_used[channel]) channels.push_back(channel);
      }
    }
  }
  fill_octet();

  places.assign(grid.result_channels, -1);
  std::vector<Octet> octets;
  for (size_t list = first; list < channels.size(); list += 8) {
    Octet octet{static_cast<int32_t>(list), channels[list] % 8 == 0 ? channels[list] : -1, 0, 0};
    for (int i = 0; i < 8; ++i) {
      const int32_t channel = channels[list + i];
      if (channel != octet.start + i) octet.start = -1;
      if (channel < 0) continue;
      places[channel] = list - first + i;
      octet.used |= is_used[channel] << i;
    }
    octets.push_back(octet);
  }
  return octets;
}

template <typename T>
void sort_unique(std::vector<T>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// Cuts 0 to `count` into runs of at most `most`. A family is a run of neighbours that are alike. One that would fill
// more than half a run gets runs of its own, since sharing them would double their work.
template <typename AreAlike>
std::vector<std::vector<int32_t>> cut_by_family(int32_t count, size_t most, AreAlike are_alike) {
  std::vector<std::vector<int32_t>> runs;
  bool is_open = false;
  for (int32_t first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && are_alike(first, end);) ++end;
    const bool is_large = 2 * size_t(end - first) > most;
    is_open &= !is_large;
    for (int32_t member = first; member < end; ++member) {
      if (!is_open || runs.back().size() == most) runs.emplace_back();
      runs.back().push_back(member);
      is_open = true;
    }
    is_open = !is_large;
  }
  return runs;
}

}  // namespace

// Calls visit(item, link, the source's place in the block, its key, its place in the octet).
template <typename Visit>
void CellTiling::for_each_feed(Visit visit) const {
  std::vector<std::pair<const Item*, int32_t>> last_seen(grid.source_channels);  // the item, and the copy in it
  for (const Item& item : grid.items) {
    for (const Link& link : grid.links.slice(item.first_link, item.link_count)) {
      const BlockView block = grid.view(link);
      for (int32_t source = 0; source < block.source_count; ++source) {
        const int32_t channel = grid.channels[block.first_source + source], place = source_places_[channel];
        auto& [seen_in, copy] = last_seen[channel];
        copy = std::exchange(seen_in, &item) == &item ? copy + 1 : 0;
        visit(item, link, source, SourceKey{place / 8} << 32 | copy, place % 8);
      }
    }
  }
}

CellTiling::CellTiling(const ChannelPlan& plan, bool forward, Order order, int shape_index)
    : grid(forward ? plan.fprop : plan.bprop), shape(kMmaShapes[shape_index]), first_cells{0} {
  std::vector<bool> is_read(grid.source_channels);
  for (int32_t index = 0; index < grid.blocks.size; ++index) {
    const BlockView block = grid.view({index, 0, 0});
    for (int32_t channel : grid.channels.slice(block.first_source, block.source_count)) is_read[channel] = true;
  }
  channels.assign(8, -1);  // the list of an octet that only fills a strip
  const auto source_octets = make_octets(forward ? plan.bprop : plan.fprop, order, is_read, channels, source_places_);
  const auto result_octets =
      make_octets(grid, order, std::vector<bool>(grid.result_channels, true), channels, result_places_);

  std::vector<SourceKeys> keys_of_item(grid.items.size), keys(result_octets.size());
  for_each_feed([&](const Item& item, const Link&, int32_t, SourceKey key, int32_t) {
    SourceKeys& own = keys_of_item[&item - grid.items.rows];
    if (own.empty() || own.back() != key) own.push_back(key);
  });
  for (const Item& item : grid.items) {
    SourceKeys own = std::move(keys_of_item[&item - grid.items.rows]);
    sort_unique(own);
    int32_t last_octet = -1;
    for (int32_t channel : grid.results.slice(item.first_result, item.result_count)) {
      const int32_t octet = result_places_[channel] / 8;
      if (std::exchange(last_octet, octet) != octet) keys[octet].insert(keys[octet].end(), own.begin(), own.end());
    }
  }
  for (SourceKeys& own : keys) sort_unique(own);

  const auto strips =
      cut_by_family(keys.size(), shape.octets, [&](int32_t a, int32_t b) { return keys[a] == keys[b]; });
  const auto are_alike = [&](int32_t a, int32_t b) { return keys[strips[a][0]] == keys[strips[b][0]]; };
  result_rows_.resize(keys.size());
  for (const auto& members : cut_by_family(strips.size(), shape.strips, are_alike)) {
    add_panel({strips.begin() + members.front(), strips.begin() + members.back() + 1}, keys, source_octets,
              result_octets);
  }
}

void CellTiling::add_panel(const std::vector<std::vector<int32_t>>& strips,
                           const std::vector<SourceKeys>& keys_of_result, const std::vector<Octet>& source_octets,
                           const std::vector<Octet>& result_octets) {
  std::vector<std::pair<SourceKey, int>> uses;
  for (int strip = 0; strip < shape.strips; ++strip) {
    SourceKeys keys;
    const size_t end = results.size() + shape.octets;
    for (size_t i = 0; size_t(strip) < strips.size() && i < strips[strip].size(); ++i) {
      const int32_t octet = strips[strip][i];
      keys.insert(keys.end(), keys_of_result[octet].begin(), keys_of_result[octet].end());
      result_rows_[octet] = results.size();
      results.push_back(result_octets[octet]);
    }
    results.resize(end, {0, -1, 0, 0});
    sort_unique(keys);
    for (SourceKey key : keys) uses.emplace_back(key, strip);
    cell_sources_.insert(cell_sources_.end(), keys.begin(), keys.end());
    first_cells.push_back(cell_sources_.size());
  }

  std::sort(uses.begin(), uses.end());
  const int32_t first_source = sources.size();
  for (size_t use = 0; use < uses.size(); ++use) {
    if (use == 0 || uses[use].first != uses[use - 1].first) sources.push_back(source_octets[uses[use].first >> 32]);
    sources.back().strips |= 1 << uses[use].second;
  }
  panels.push_back({first_source, static_cast<int32_t>(sources.size()) - first_source});
}

std::vector<int32_t> CellTiling::pairs() const {
  std::vector<int32_t> entries(cell_sources_.size() * cell_entries(), -1);
  for_each_feed([&](const Item& item, const Link& link, int32_t source, SourceKey key, int32_t source_place) {
    const BlockView block = grid.view(link);
    int64_t strip = -1, cell = 0;
    for (int32_t lane = 0; lane < item.result_count; ++lane) {
      const int32_t place = result_places_[grid.results[item.first_result + lane]], row = result_rows_[place / 8];
      if (std::exchange(strip, row / shape.octets) != row / shape.octets) {
        const auto cells = cell_sources_.begin();
        cell = std::lower_bound(cells + first_cells[strip], cells + first_cells[strip + 1], key) - cells;
      }
      entries[((cell * shape.octets + row % shape.octets) * 8 + source_place) * 8 + place % 8] =
          block.first_pair + source * block.source_step + grid.places[link.first_place + lane] * block.result_step;
    }
  });
  return entries;
}

JobList::JobList(const CellTiling& tiling, int64_t taps, int32_t octets) {
  const MmaShape shape = tiling.shape;
  for (int32_t panel = 0; panel < static_cast<int32_t>(tiling.panels.size()); ++panel) {
    const Octet* sources = tiling.sources.data() + tiling.panels[panel].first_source;
    std::vector<int64_t> next_cells(&tiling.first_cells[panel * shape.strips],
                                    &tiling.first_cells[(panel + 1) * shape.strips]);
    for (int32_t first = 0, count; first < tiling.panels[panel].source_count; first += count) {
      // Take sources for as long as their slices fit the warps of one block.
      std::vector<uint32_t> masks(shape.strips);
      for (count = 0; count < octets && first + count < tiling.panels[panel].source_count; ++count) {
        std::vector<uint32_t> grown = masks;
        int64_t warps = 0;
        for (int strip = 0; strip < shape.strips; ++strip) {
          grown[strip] |= (sources[first + count].strips >> strip & 1) << count;
          warps += ceil_div(__builtin_popcount(grown[strip]) * taps, shape.slices);
        }
        if (count > 0 && warps > kJobWarps) break;
        masks = grown;
      }

      // Warps that would idle share the work of the others.
      const auto warps_needed = [&](int64_t slices_in_warp) {
        int64_t warps = 0;
        for (uint32_t mask : masks) warps += ceil_div(__builtin_popcount(mask) * taps, slices_in_warp);
        return warps;
      };
      int64_t most = shape.slices;
      while (most > 2 && warps_needed(most - 2) <= kJobWarps) most -= 2;

      for (int strip = 0; strip < shape.strips; ++strip) {
        const int64_t cells = __builtin_popcount(masks[strip]);
        for (int64_t slice = 0; slice < cells * taps; slice += most) {
          if (warp_jobs.size() % kJobWarps == 0)
            jobs.push_back({panel, int32_t(sources + first - tiling.sources.data()), count, 0});
          uint32_t mask = masks[strip];
          for (int64_t cell = 0; cell < slice / taps; ++cell) mask &= mask - 1;
          jobs.back().strips |= 1 << strip;
          warp_jobs.push_back({int32_t(next_cells[strip] * taps + slice), int32_t(slice % taps), uint16_t(mask),
                               uint8_t(strip), uint8_t(std::min(most, cells * taps - slice))});
        }
        next_cells[strip] += cells;
      }
      warp_jobs.resize(round_up(warp_jobs.size(), kJobWarps), WarpJob{});
    }
  }
}

}  // namespace blocksparse::cuda
