#include "gpu/cuda/persistent/panels.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"

namespace blocksparse::cuda::persistent {
namespace {

// Of a member with a panel, in one search. Past it, only the next few members are compared.
constexpr int64_t kMostComparisons = 1 << 19;

}  // namespace

int32_t Panel::place_of(int32_t sector) const {
  return std::lower_bound(sectors.begin(), sectors.end(), sector) - sectors.begin();
}

std::vector<Panel> gather_panels(const std::vector<Sectors>& of_members, int32_t size) {
  int64_t reads = 1;
  int32_t sector_count = 0;
  for (const Sectors& own : of_members) {
    reads += own.size() + 1;
    if (!own.empty()) sector_count = std::max(sector_count, own.back() + 1);
  }
  const size_t window = std::max<int64_t>(kMostComparisons / reads, 1);
  std::vector<int32_t> waiting(of_members.size()), last_panel(sector_count, -1);  // the next member is at the back
  std::iota(waiting.rbegin(), waiting.rend(), 0);

  std::vector<Panel> panels;
  while (!waiting.empty()) {
    const int32_t number = panels.size();
    Panel& panel = panels.emplace_back();
    while (!waiting.empty() && int32_t(panel.members.size()) < size) {
      auto best = waiting.rbegin();
      double best_share = 0;
      for (auto member = best, end = best + std::min(window, waiting.size()); member != end; ++member) {
        const Sectors& own = of_members[*member];
        const double held = std::count_if(own.begin(), own.end(), [&](int32_t s) { return last_panel[s] == number; });
        if (held > best_share * own.size()) best = member, best_share = held / own.size();
        if (best_share == 1 || panel.members.empty()) break;
      }
      panel.members.push_back(*best);
      for (const int32_t sector : of_members[*best]) {
        if (std::exchange(last_panel[sector], number) != number) panel.sectors.push_back(sector);
      }
      waiting.erase(std::next(best).base());
    }
    std::sort(panel.members.begin(), panel.members.end());
    std::sort(panel.sectors.begin(), panel.sectors.end());
  }
  return panels;
}

std::vector<int32_t> deal_tasks(const std::vector<double>& costs, int32_t warps) {
  std::vector<int32_t> longest_first(costs.size()), dealt(costs.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::stable_sort(longest_first.begin(), longest_first.end(), [&](auto a, auto b) { return costs[a] > costs[b]; });
  // A warp with one task reads the boxes once and in order, so any number of them can stream through the ring.
  const bool has_one_each = int32_t(costs.size()) <= warps;
  std::vector<double> of_warps(warps);
  double of_schedulers[kSchedulers] = {};
  for (const int32_t task : longest_first) {
    const auto load = [&](int32_t warp) {
      return std::tuple(has_one_each && of_warps[warp] > 0, of_schedulers[warp % kSchedulers], of_warps[warp]);
    };
    for (int32_t warp = 1; warp < warps; ++warp) {
      if (load(warp) < load(dealt[task])) dealt[task] = warp;
    }
    of_warps[dealt[task]] += costs[task] + 1;
    of_schedulers[dealt[task] % kSchedulers] += costs[task] + 1;
  }
  return dealt;
}

BlockShares::BlockShares(const std::vector<double>& cycles_of_tile, int64_t tiles, int32_t multiprocessors)
    : blocks(cycles_of_tile.size(), 1), total(blocks.size()) {
  std::priority_queue<std::pair<double, int32_t>> slowest;
  for (int32_t panel = 0; panel < total; ++panel) slowest.emplace(cycles_of_tile[panel] * tiles, panel);
  if (total == 1) blocks[0] = total = ceil_div(tiles, ceil_div(tiles, multiprocessors));
  // The slowest panel gets as many more as spare it a tile.
  for (;;) {
    const int32_t panel = slowest.top().second;
    const int64_t turns = ceil_div(tiles, blocks[panel]);
    const int64_t more = turns > 1 ? ceil_div(tiles, turns - 1) - blocks[panel] : multiprocessors;
    if (total + more > multiprocessors) {
      cycles = cycles_of_tile[panel] * turns * ceil_div(total, multiprocessors);
      return;
    }
    blocks[panel] += more, total += more;
    slowest.pop();
    slowest.emplace(cycles_of_tile[panel] * ceil_div(tiles, blocks[panel]), panel);
  }
}

}  // namespace blocksparse::cuda::persistent
