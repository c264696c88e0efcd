// What indirect convolution costs, and how it is cut into tasks.
#include "cpu/common/costs.h"
#include "cpu/indirect/driver.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kMostTaps = 512;  // bounds the tables of addresses

// With more, a tap's products outweigh its addresses.
constexpr int32_t kMostJoinedChannels = 12;

// Long enough to hide a task's start, and short enough for the threads to end together.
constexpr double kTaskCycles = 1e5;
// A source that another core has just written costs as much to fetch as this many weights, which nobody writes.
constexpr double kWeightsForSource = 8;

// How many taps count as one (indirection.h).
int32_t joined_taps(const Request& request, const IndirectTiling& tiling) {
  const auto& taps = request.taps->axes[2].taps;
  const int32_t channels = request.grid.source_channels, count = taps.size();
  const auto reads_all = [&](const VectorTile& tile) {
    return tile.feeds == channels && has_runs_of_feeds(tile, channels);
  };
  if (tiling.is_diagonal || tiling.has_dot_products) return 1;
  if (channels > kMostJoinedChannels || request.image.phase_count() > 1 || count < 2) return 1;
  const bool are_neighbours = taps.back().offset - taps.front().offset == count - 1;
  return are_neighbours && std::all_of(tiling.tiles.begin(), tiling.tiles.end(), reads_all) ? count : 1;
}

double total_cycles(const IndirectTiling& tiling, const ImageGrid& image, const Problem& call, int32_t joined) {
  const double results = double(call.batch) * image.result_positions();
  const double products = results / image.phase_count() * image.taps();
  const bool streams_once = !tiling.is_diagonal && call.pass != BS_UPDAT;  // its tiles share the sources in the cache
  const bool has_runs = tiling.run && streams_once;
  double source_bytes = double(image.source_positions()) / image.result_positions() * 4;
  if (streams_once) source_bytes = std::min(source_bytes, 4.0 * image.taps()) / 2;
  // Runs of one tap fetch their sources while they multiply.
  if (has_runs && image.taps() == 1) source_bytes = 0;
  const double weight_cycles =
      streams_once ? kPackWeight + kWeightFetch : (kGatherWeight + kWeightFetch) / (tiling.is_diagonal ? 1 : 1.5);
  double cycles = products / joined * kMapPixel + tiling.weight_count * image.taps() * weight_cycles;
  for (const VectorTile& tile : tiling.tiles) {
    const int64_t vectors = tiling.vectors_of(tile);
    // The fewer products that a load serves, the more the loads count.
    const double loads = vectors == 1 ? 0.7 : vectors == 2 && !has_runs ? 0.25 : 0;
    double step = tiling.is_diagonal ? kFma + 0.5 / tile.feeds : kFma * (vectors + loads);
    if (tiling.fold > 1 && call.pass != BS_UPDAT) {
      const int64_t folded = ceil_div(tile.channel_count * tiling.fold, tiling.lanes);
      step = kFma * (folded + (folded == 1 ? 0.7 : 0.25)) / tiling.fold;
      cycles += results * 1.5 * folded;
    }
    const double weight_bytes = tiling.weights_of(tile) * image.taps() * 4.0;
    cycles += products * (tile.feeds * step / (1 + tiling.has_dot_products) + double(!tiling.is_diagonal) / joined) *
              (weight_bytes > kCacheFraction * cache_bytes() ? 1.5 : 1);
    cycles +=
        results * (vectors * kStreamVector +
                   (tiling.is_diagonal ? tile.feeds + kStreamVector : tile.feeds * source_bytes / 64 * kStreamVector));
  }
  // The filter gradient reads each source's cache line once for every few feeds.
  if (call.pass != BS_UPDAT) return cycles;
  if (tiling.is_diagonal) return tiling.tiles[0].feeds <= 8 ? cycles : 1.6 * cycles;
  return cycles * (tiling.tiles[0].channel_count > 2 * tiling.lanes ? 1.5 : 2.3);
}

// A group is a run of tiles, and a split a run of indirection buffers.
TaskGrid cut_tasks(const Request& request, const IndirectTiling& tiling, int64_t buffers, double cycles) {
  const int64_t weights = tiling.weight_count * request.taps->taps().live.size;
  const int64_t workers = std::clamp<double>(cycles / kWakeThread, 1, request.threads);
  const bool is_updat = request.call.pass == BS_UPDAT;
  const int64_t tasks_of_thread = is_updat ? 8 : std::clamp<double>(cycles / workers / kTaskCycles, 4, 32);
  const int64_t tasks = workers == 1 ? 1 : tasks_of_thread * workers,
                by_cache = std::ceil(weights * 4 / (0.3 * cache_bytes()));
  const int64_t most_groups = tiling.tiles.size() - tiling.has_overlap();
  if (!is_updat) {
    // Each thread reads all of the weights or all of the sources.
    const double sources = double(request.call.batch) * request.image.source_positions() * request.grid.source_channels;
    const bool by_pixels = weights <= kWeightsForSource * sources && buffers >= workers;
    const int64_t wanted = by_pixels ? std::max(by_cache, ceil_div(tasks, buffers))
                                     : round_up(std::max<int64_t>(2 * by_cache, tasks / buffers), workers);
    const int64_t groups = std::clamp<int64_t>(wanted, 1, most_groups);
    int64_t splits = ceil_div(tasks, groups);
    // The later groups of a split should find its sources in a cache.
    if (by_pixels) splits = round_up(std::max<int64_t>(splits, sources * 4 / (2 * cache_bytes())), workers);
    splits = std::min(splits, buffers);
    return {groups, splits, int32_t(std::min(workers, groups * splits)), 1, by_pixels};
  }
  const int64_t splits = std::clamp<int64_t>(std::min(buffers / 2, (1 << 20) / std::max<int64_t>(weights, 1)), 1, 32);
  const int64_t groups = std::clamp(std::max(by_cache, tasks / 2 / splits), int64_t{1}, most_groups);
  return {groups, splits, int32_t(std::min(workers, groups * splits))};
}

}  // namespace

std::optional<Offer> offer_indirect(const Request& request) {
  if (request.call.layout != BS_CHANNELS_LAST) return {};
  if (request.image.taps() > kMostTaps || request.image.phase_count() > kMostTaps) return {};
  const auto tiling = request.tiling<IndirectTiling>(request.call.dtype);
  if (tiling->tiles.empty()) return {};
  const int32_t joined = joined_taps(request, *tiling);
  const double cycles = total_cycles(*tiling, request.image, request.call, joined);
  return Offer{cycles, [&request, tiling, cycles, joined] {
                 const Indirection indirection(request, tiling->is_diagonal ? kTallestTile : 1, joined);
                 const TaskGrid tasks = cut_tasks(request, *tiling, indirection.buffer_count(), cycles);
                 return make_indirect_pass(request, tiling, indirection, tasks);
               }};
}

}  // namespace blocksparse::cpu
