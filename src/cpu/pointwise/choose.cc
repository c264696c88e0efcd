// What pointwise convolution costs, and how it is cut into tasks.
#include "cpu/common/costs.h"
#include "cpu/direct/channel_ranges.h"
#include "cpu/pointwise/driver.h"
#include "cpu/pointwise/tiling.h"

namespace blocksparse::cpu {
namespace {

constexpr double kStripChannel = 7;  // one vector of one channel, between tensor and plane
constexpr double kSegmentStart = 30;

TaskGrid cut_tasks(const Request& request, int64_t vectors, double cycles) {
  const int64_t workers = std::clamp<double>(cycles / kWakeThread, 1, request.threads);
  const int64_t ranges = request.tiling<RangeTiling>()->ranges.size();
  int64_t strips = ceil_div(vectors, kStripVectors);
  // Each group transposes all the sources again, so there are several only where the strips are too few to share out.
  const int64_t groups = workers > 1 && strips < 4 * workers ? std::min(workers, ranges) : 1;
  if (groups == 1) strips = std::min(round_up(strips, workers), vectors);
  return {groups, strips, int32_t(std::min(workers, groups * strips))};
}

}  // namespace

std::optional<Offer> offer_pointwise(const Request& request) {
  const Problem& call = request.call;
  if (call.pass == BS_UPDAT || call.layout != BS_CHANNELS_LAST || !request.kernels<PointwiseKernels>().pack) return {};
  if (request.image.taps() != 1 || request.image.phase_count() != 1 || request.taps->taps().live.size != 1) return {};

  const ChannelGrid& grid = request.grid;
  double steps = 0;
  for (const RowTile& tile : request.rows->tiles) steps += tile.feeds;
  const double segments =
      request.rows->tiles.size() * ceil_div(grid.source_channels, PointwiseTiling::chunk_length(request));
  // The tables must grow no faster than the map.
  if (segments > steps + request.rows->tiles.size()) return {};

  const int64_t vectors = ceil_div(call.batch * request.image.result_positions(), request.common.lanes);
  const double strips = ceil_div(vectors, kStripVectors), weights = steps * kStripTileRows;
  // A lone vector waits for each sum's last addition.
  const double cycles = std::max<double>(vectors, 2) * weights * kFma +
                        vectors * kStripChannel * (grid.source_channels + grid.result_channels) +
                        strips * (segments * kSegmentStart + kTask / 4) + weights * (kPackWeight + kWeightFetch);
  return Offer{cycles, [&request, vectors, cycles] {
                 return make_pointwise_pass(request, cut_tasks(request, vectors, cycles));
               }};
}

}  // namespace blocksparse::cpu
