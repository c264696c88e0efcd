// The search among sizes of patch, bands and groups of tiles.
#include <cmath>

#include "cpu/common/costs.h"
#include "cpu/winograd_2d/driver.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kMostTaps = 512;
constexpr int64_t kMostPatches = 1024;  // in a band
// Behind each element's bound in docs/reference/numerics.md. At half of this, 3x3 layers take about a tenth longer.
constexpr double kMostErrorGain = 400;
// The transforms round too, so shorter sums earn no larger patch.
constexpr double kLeastTerms = 48;

struct Candidate {
  std::array<const PatchAxis*, 2> axes{};
  int64_t samples = 0;
  std::array<int64_t, 2> lengths{};
  const TileGrouping* grouping = nullptr;
  int64_t splits = 0;
  Crew crew{0, INFINITY};
  double work = 0;
  bool has_private_weights = false;
};

// An axis's parts together, for one length of band.
struct AxisLoad {
  AxisLoad(const PatchAxis& axis, int64_t band_length, bool is_updat)
      : length(band_length), bands(ceil_div(axis.positions, length)) {
    for (const AxisPart& part : axis.parts) {
      const WinogradSize& size = *part.size;
      const double patches = axis.patches_in(part, std::min(length, axis.positions));
      points += size.points();
      places += size.points() * double(axis.patches_in(part, axis.positions));
      most_places = std::max(most_places, size.points() * patches);
      most_patches = std::max(most_patches, patches);
      if (size.error_gain(is_updat) >= gain) gain = size.error_gain(is_updat), main_patches = patches;
    }
  }

  int64_t length;
  double bands, points = 0, places = 0;                        // a place is a point of a patch; of the whole axis
  double most_places = 0, most_patches = 0, main_patches = 0;  // of one part in one band
  double gain = 1;
};

class Search {
 public:
  Search(const PatchTiling& tiling, const ImageGrid& image, const Problem& call)
      : tiling_(tiling), call_(call), taps_(image.taps()) {
    for (const VectorTile& tile : tiling.tiles) {
      const int64_t vectors = tiling.vectors_of(tile);
      weights_[vectors > 1] += double(vectors) * tile.feeds;
      vectors_ += vectors;
      most_feeds_ = std::max<double>(most_feeds_, tile.feeds);
      most_weights_ = std::max<double>(most_weights_, vectors * tile.feeds);
    }
  }

  void try_bands(const std::array<const PatchAxis*, 2>& axes, int32_t threads, Candidate& best) const {
    std::vector<AxisLoad> loads[2];
    for (int i = 0; i < 2; ++i) {
      for (int64_t units : part_lengths(axes[i]->units(), 1, kMostPatches)) {
        loads[i].emplace_back(*axes[i], units * axes[i]->unit(), call_.pass == BS_UPDAT);
      }
    }
    for (int64_t samples : part_lengths(call_.batch, 1, kMostPatches)) {
      for (const AxisLoad& y : loads[0]) {
        for (const AxisLoad& x : loads[1]) {
          // Bands are whole rows, and whole samples, where they can be.
          if ((samples > 1 && y.bands * x.bands > 1) || (y.length > axes[0]->unit() && x.bands > 1)) continue;
          try_groupings(axes, samples, y, x, threads, best);
        }
      }
    }
  }

  void try_groupings(const std::array<const PatchAxis*, 2>& axes, int64_t samples, const AxisLoad& y, const AxisLoad& x,
                     int32_t threads, Candidate& best) const {
    const bool is_updat = call_.pass == BS_UPDAT;
    const double patches = samples * y.main_patches * x.main_patches;
    if (samples * y.most_patches * x.most_patches > kMostPatches) return;
    const double terms = std::max(is_updat ? patches : most_feeds_, kLeastTerms);
    if (y.gain * x.gain * std::sqrt(terms) > kMostErrorGain) return;

    const double bands = ceil_div(call_.batch, samples) * y.bands * x.bands, weights = weights_[0] + weights_[1];
    const double places = call_.batch * y.places * x.places, points = y.points * x.points;
    const double most_splits = std::max(std::floor(std::min({bands, 16.0, (1 << 17) / (weights * taps_ + 1)})), 1.0);
    const double splits = is_updat ? std::ceil(bands / std::ceil(bands / most_splits)) : bands;
    // With few sums, a tile waits for each one's last addition.
    const auto step = [&](double sums, double cycles) { return std::max(cycles, is_updat ? 0 : 4.4 / sums); };
    // In a tile of one vector, each product has a load of its own.
    const double lone_fma = kFma + (is_updat || tiling_.is_folded() ? 0.15 : 0.4);
    const double products = weights_[0] * step(patches, lone_fma) + weights_[1] * step(2 * patches, kFma);
    const bool has_private_weights = bands * axes[0]->parts.size() * axes[1]->parts.size() == 1;
    const double vector_bytes = tiling_.lanes * sizeof(float);
    const double place_bytes = samples * y.most_places * x.most_places * vector_bytes;
    const double weight_bytes = most_weights_ * (taps_ + x.points) * vector_bytes;

    for (const TileGrouping& grouping : tiling_.groupings) {
      if (grouping.most_windows * place_bytes > 16 * cache_bytes()) continue;
      const double groups = grouping.groups.size();
      const double held_vectors = grouping.most_windows + vectors_ / tiling_.tiles.size();
      const double overflow = (held_vectors * place_bytes + weight_bytes) / (0.6 * cache_bytes());
      // A few cache lines of a pixel come slower than many.
      double total = places * (products + kPatchVector * (grouping.window_count + groups / 4 + vectors_));
      total += bands * (weights * points * kPatchWeight * (1 + is_updat) + groups * kTask);
      total *= 1 + 0.15 * std::log2(std::max(overflow, 1.0));
      total += weights * taps_ * (kPackWeight * tiling_.lanes + (bands > 1 ? (bands + splits) * kStreamVector / 2 : 0));
      const double uneven = grouping.most_weights * groups / std::max<double>(tiling_.weight_count, 1);
      const double longest = total / (groups * bands) * std::ceil(bands / splits) * std::max(uneven, 1.0);
      const Crew crew = crew_for(total, groups * splits, longest, threads);
      if (crew.cycles < best.crew.cycles) {
        best = {axes, samples, {y.length, x.length}, &grouping, int64_t(splits), crew, total, has_private_weights};
      }
    }
  }

 private:
  const PatchTiling& tiling_;
  const Problem& call_;
  const double taps_;
  double weights_[2] = {};  // vectors for one tap, in tiles of one vector and of more
  double vectors_ = 0, most_feeds_ = 0, most_weights_ = 0;
};

std::vector<PatchAxis> axis_options(const AxisTaps& taps, const Problem& call) {
  std::vector<PatchAxis> options;
  for (int32_t results = 1; results <= 8; ++results) {
    const auto option = PatchAxis::of(taps, results);
    if (!option) continue;
    // Parts add up in the result tensor, where a 16-bit type would round them.
    const bool adds = option->parts.size() > size_t(taps.row.result_step) && call.pass != BS_UPDAT;
    if (!adds || call.dtype == BS_FLOAT32) options.push_back(*option);
  }
  return options;
}

// The sizes of patch decide the rounding, and so do the bands of the filter gradient. The threads may change the rest.
PatchChoice fit_to_threads(const Search& search, const std::array<PatchAxis, 2>& axes, const Candidate& nominal,
                           const Request& request) {
  const auto& [y, x] = axes;
  Candidate best;
  if (request.call.pass == BS_UPDAT) {
    search.try_groupings({&y, &x}, nominal.samples, {y, nominal.lengths[0], true}, {x, nominal.lengths[1], true},
                         request.threads, best);
  } else {
    search.try_bands({&y, &x}, request.threads, best);
  }
  const TaskGrid tasks{int64_t(best.grouping->groups.size()), best.splits, best.crew.workers};
  return {axes, best.samples, best.lengths, best.grouping, tasks, best.has_private_weights};
}

}  // namespace

std::optional<Offer> offer_winograd_2d(const Request& request) {
  const Problem& call = request.call;
  const auto& [depth, height, width] = request.taps->axes;
  if (call.layout != BS_CHANNELS_LAST || call.dtype == BS_FLOAT64) return {};
  if (depth.row.result_size > 1 || depth.row.source_size > 1 || depth.row.filter_size > 1 || depth.taps.empty())
    return {};
  // A 1x1 filter would save no products, and pay for the copies.
  if (request.image.taps() == 1 || request.image.taps() > kMostTaps) return {};
  const auto tiling = request.tiling<PatchTiling>();
  if (tiling->tiles.empty()) return {};

  const Search search(*tiling, request.image, call);
  const auto heights = axis_options(height, call), widths = axis_options(width, call);
  Candidate nominal;
  for (const PatchAxis& y : heights) {
    for (const PatchAxis& x : widths) search.try_bands({&y, &x}, kNominalThreads, nominal);
  }
  if (!nominal.grouping) return {};
  const std::array<PatchAxis, 2> axes{*nominal.axes[0], *nominal.axes[1]};
  return Offer{nominal.work, [&request, tiling, search, axes, nominal] {
                 return make_winograd_2d_pass(request, tiling, fit_to_threads(search, axes, nominal, request));
               }};
}

}  // namespace blocksparse::cpu
