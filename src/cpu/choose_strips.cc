#include <cmath>

#include "cpu/choose.h"
#include "cpu/costs.h"

namespace blocksparse::cpu {

double in_place_cycles(const StripTiling& tiling, const ImageGrid& image, const Problem& call) {
  constexpr int64_t kMostInPlaceTaps = 512;  // bounds the tables of addresses
  if (tiling.strips.empty() || image.taps() > kMostInPlaceTaps || image.phase_count() > kMostInPlaceTaps)
    return INFINITY;
  if (tiling.has_dot_products && call.pass == BS_UPDAT) return INFINITY;
  const double results = double(call.batch) * image.result_positions(),
               products = results / image.phase_count() * image.taps();
  const double source_bytes = double(image.source_positions()) / image.result_positions() * 4;
  double cycles = products * kMapSlot +
                  tiling.weight_count * image.taps() * (kGatherWeight + kWeightFetch) / (tiling.is_diagonal ? 1 : 1.5);
  for (const Strip& strip : tiling.strips) {
    const int64_t vectors = ceil_div(strip.channel_count, tiling.lanes);
    // The fewer products that a load serves, the more the loads count.
    const double step = tiling.is_diagonal ? kFma + 0.5 / strip.feeds
                                           : kFma * (vectors + (vectors == 1   ? 0.7
                                                                : vectors == 2 ? 0.25
                                                                               : 0));
    const double weight_bytes = tiling.weights_of(strip) * image.taps() * 4.0;
    cycles += products * (strip.feeds * step / (1 + tiling.has_dot_products) + !tiling.is_diagonal) *
              (weight_bytes > kCacheShare * cache_bytes() ? 1.5 : 1);
    cycles +=
        results * (vectors * kStreamVector + (tiling.is_diagonal ? strip.feeds + kStreamVector
                                                                 : strip.feeds * source_bytes / 64 * kStreamVector));
  }
  // The filter gradient reads each source's cache line once for every few feeds.
  if (call.pass != BS_UPDAT) return cycles;
  if (tiling.is_diagonal) return tiling.strips[0].feeds <= 8 ? cycles : 1.6 * cycles;
  return cycles * (tiling.strips[0].channel_count > 2 * tiling.lanes ? 1.5 : 2.3);
}

StripCut cut_strips(const StripTiling& tiling, int64_t weights, int64_t chunks, const Problem& call, double cycles,
                    int32_t threads) {
  const int64_t workers = std::clamp<double>(cycles / kWakeThread, 1, threads), tasks = workers == 1 ? 1 : 8 * workers;
  const int64_t by_cache = std::ceil(weights * 4 / (0.3 * cache_bytes()));
  const int64_t most_groups = std::max<int64_t>(tiling.strips.size() - tiling.is_diagonal, 1);
  const int64_t shares = call.pass == BS_UPDAT
                             ? std::min({chunks / 2, int64_t{32}, (1 << 20) / std::max<int64_t>(weights, 1)})
                             : std::min(chunks, ceil_div(tasks, std::clamp<int64_t>(by_cache, 1, most_groups)));
  StripCut cut{0, std::max<int64_t>(shares, 1), 0};
  cut.groups = std::clamp(std::max(by_cache, tasks / 2 / cut.shares), int64_t{1}, most_groups);
  cut.workers = std::min(workers, cut.groups * cut.shares);
  return cut;
}

}  // namespace blocksparse::cpu
