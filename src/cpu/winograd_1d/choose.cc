// Chooses the size of the transform, and leaves the bands to direct convolution's search.
#include <algorithm>

#include "cpu/winograd_1d/driver.h"

namespace blocksparse::cpu {
namespace {

// This algorithm serves the op objects, and OpenAI's tests hold each of their elements to 1e-4.
constexpr double kMostErrorGain = 130;

// Whether every tap is live and reads the position next to the last one's, with no stride.
bool is_contiguous(const AxisTaps& axis) {
  const auto& taps = axis.taps;
  if (axis.row.source_step > 1 || taps.size() < 2) return false;
  const int64_t direction = taps[1].offset > taps[0].offset ? 1 : -1;
  return std::all_of(taps.begin(), taps.end(),
                     [&](const AxisTaps::Tap& tap) { return tap.offset == taps[0].offset + tap.index * direction; });
}

// The height as the bands see it. A position is a run of results, each in a phase of its own. Each of its sources is a
// tap with a segment of its own, and in place of the phases' taps come the points.
AxisTaps in_runs(const AxisTaps& height, const WinogradSize& size) {
  AxisTaps runs = height;
  runs.row.result_step = runs.row.source_step = size.results;
  runs.row.filter_size = size.points();
  runs.positions = ceil_div(height.positions, size.results);
  runs.taps.clear();
  runs.first_tap = {0};
  for (int32_t point = 0; point < size.points(); ++point) {
    runs.taps.push_back({point, std::min(height.taps.front().offset, height.taps.back().offset) + point});
    runs.first_tap.push_back(point + 1);
  }
  return runs;
}

}  // namespace

std::optional<Offer> offer_winograd_1d(const Request& request) {
  const auto& [depth, height, width] = request.taps->axes;
  if (request.call.dtype == BS_FLOAT64 || request.image.phase_count() > 1) return {};
  if (!request.taps->taps().in_filter_order || !is_contiguous(height)) return {};
  double terms = 1;
  for (const RowTile& tile : request.rows->tiles) terms = std::max<double>(terms, tile.feeds);
  terms *= depth.taps.size() * width.taps.size();

  std::shared_ptr<const BandSearch> best;
  const WinogradSize* best_size = nullptr;
  for (const WinogradSize& size : kWinogradSizes) {
    const double gain = size.error_gain(request.call.pass == BS_UPDAT);
    if (size.taps != height.row.filter_size || gain * std::sqrt(terms) > kMostErrorGain) continue;
    const auto search = std::make_shared<const BandSearch>(request, ImageAxes{depth, in_runs(height, size), width},
                                                           HeightTransform{size.results, size.points()});
    if (search->is_found() && (!best || search->elapsed_cycles() < best->elapsed_cycles()))
      best = search, best_size = &size;
  }
  if (!best) return {};
  return Offer{best->total_cycles(),
               [&request, best, best_size] { return make_winograd_1d_pass(request, best->choose(), *best_size); }};
}

}  // namespace blocksparse::cpu
