#include "cpu/choose.h"

#include <cmath>
#include <list>
#include <utility>

#include "core/arithmetic.h"
#include "cpu/costs.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kCorrelatedBytes = 20 << 10;
constexpr int64_t kMostBandSlots = 8192;

std::vector<BandAxis> band_axes(const AxisTaps& taps, bool innermost, int64_t lanes) {
  std::vector<BandAxis> axes;
  for (int64_t length : part_lengths(taps.positions, innermost ? 3 * lanes : 1, kMostBandSlots)) {
    axes.emplace_back(taps, length, 2 * length + 2);
    // Lanes idle over a row's halo. Copies of the row, one for each tap, cost packing instead.
    if (innermost && axes.back().pitch > length && taps.taps.size() <= 16) axes.emplace_back(taps, length, 0);
  }
  return axes;
}

struct Candidate {
  std::array<const BandAxis*, 3> axes{};
  int64_t samples = 0;
  const Grouping* grouping = nullptr;
  int64_t shares = 0;
  int32_t workers = 0;
  bool has_own_weights = false;
  double cycles = INFINITY, work = 0;  // until the last task ends, and of all tasks together
};

// The search among bands and groupings, for one algorithm.
class Search {
 public:
  Search(const ChannelTiling& tiling, std::array<AxisTaps, 3> image, const Kernels& kernels, const Problem& call,
         const Winograd* winograd)
      : tiling_(tiling), image_(std::move(image)), kernels_(kernels), call_(call), winograd_(winograd) {
    for (const AxisTaps& axis : image_) filter_weights_ *= axis.taps.size();
    const bool in_filter_order =
        image_[0].row.result_step * int64_t{image_[1].row.result_step} * image_[2].row.result_step == 1;
    if (winograd) image_[1] = image_[1].in_runs(winograd->size);
    for (int axis = 0; axis < 3; ++axis) {
      taps_ *= image_[axis].taps.size();
      phases_ *= image_[axis].row.result_step;
      options_[axis] = band_axes(image_[axis], axis == 2, kernels.lanes);
    }
    const bool by_vectors = in_filter_order && filter_weights_ >= 3 && tiling.merged_feeds.empty();
    filter_weights_ *= tiling.weight_count;
    weight_cycles_ = filter_weights_ * (by_vectors ? kPackWeight : kGatherWeight);
    if (winograd) weight_cycles_ += tiling.weight_count * taps_ * kTransformVector / kernels.lanes;
    results_ = tiling.panels.back().first_channel + tiling.panels.back().channel_count;
  }

  Candidate best(int32_t threads) const {
    Candidate best;
    for (int64_t samples : part_lengths(call_.batch, 1, kMostBandSlots)) {
      for (const BandAxis& z : options_[0]) {
        if (winograd_ && z.segments.size() > 1) continue;
        for (const BandAxis& y : options_[1]) {
          for (const BandAxis& x : options_[2]) {
            if (samples * z.length * y.length * x.length <= kMostBandSlots)
              consider({&z, &y, &x}, samples, threads, best);
          }
        }
      }
    }
    return best;
  }

  // Tries every grouping with one shape of band.
  void consider(const std::array<const BandAxis*, 3>& axes, int64_t samples, int32_t threads, Candidate& best) const {
    const BandShape shape(axes, samples, kernels_.lanes);
    double bands = ceil_div(call_.batch, samples);
    for (const BandAxis* axis : axes) bands *= axis->count;
    // A short last band saves work only if what is short lies outermost.
    const int outer = axes[0]->length > 1 ? 0 : axes[1]->length > 1 ? 1 : 2;
    const double filled = samples > 1 && shape.sample_stride >= shape.strides[outer] * axes[outer]->length
                              ? double(call_.batch) / round_up(call_.batch, samples)
                              : double(image_[outer].positions) / (axes[outer]->count * axes[outer]->length);
    const double vectors = shape.result_vectors * filled;
    const double shares = call_.pass == BS_UPDAT ? gradient_shares(bands, vectors) : bands;
    const double runs = runs_in_a_channel(axes, samples);

    for (const Grouping& grouping : tiling_.groupings) {
      if (double(grouping.most_sources) * (shape.boxes * shape.box_size + 4 * kernels_.lanes) > kMaxIndex) continue;
      const double groups = grouping.groups.size(), tasks = groups * shares;
      const auto [weight_cycles, has_own_weights] = weight_traffic(shape, grouping, bands, shares);
      const double run_cycles = kRunStart * runs * (grouping.source_count + results_);
      const double total = bands * (band_cycles(shape, vectors, grouping) + run_cycles) + weight_cycles;
      const double uneven = grouping.most_weights * groups / std::max<double>(tiling_.weight_count, 1);
      const double longest = total / (groups * bands) * std::ceil(bands / shares) * std::max(uneven, 1.0) / filled;
      const auto [workers, cycles] = share_out(total, tasks, longest, threads);
      if (cycles < best.cycles)
        best = {axes, samples, &grouping, int64_t(shares), workers, has_own_weights, cycles, total};
    }
  }

  Choice choice(const Candidate& chosen, double cycles) const {
    return {
        chosen.grouping,
        winograd_,
        Bands(image_, {*chosen.axes[0], *chosen.axes[1], *chosen.axes[2]}, call_.batch, chosen.samples, kernels_.lanes),
        chosen.shares,
        chosen.workers,
        chosen.has_own_weights,
        cycles};
  }

 private:
  // How many separate stretches of memory a band takes from each channel of a channels-first tensor.
  double runs_in_a_channel(const std::array<const BandAxis*, 3>& axes, int64_t samples) const {
    if (call_.layout == BS_CHANNELS_LAST) return 0;
    if (axes[2]->count > 1) return double(samples) * axes[0]->length * axes[1]->length * rows();
    return axes[1]->count > 1 ? samples * axes[0]->length : axes[0]->count > 1 ? samples : 0;
  }

  // As many partial sums as stay cheap to keep and to add.
  double gradient_shares(double bands, double vectors) const {
    const double by_memory = (1 << 22) / std::max(filter_weights_, 1.0);
    const double most = std::max(std::floor(std::min({bands, 64.0, bands * vectors * phases_ / 24, by_memory})), 1.0);
    return std::ceil(bands / std::ceil(bands / most));
  }

  double plane_bytes(const BandShape& shape, const Grouping& grouping) const {
    double slots = double(grouping.most_sources) * shape.boxes * shape.box_size;
    if (call_.pass == BS_UPDAT) slots += double(tiling_.widest_panel) * shape.result_vectors * shape.lanes * rows();
    return slots * kernels_.real_bytes;
  }

  double rows() const { return winograd_ ? winograd_->size.points() : 1; }

  // The cycles of bringing the weights to all bands, or their gradients back, and whether tasks keep their own.
  std::pair<double, bool> weight_traffic(const BandShape& shape, const Grouping& grouping, double bands,
                                         double shares) const {
    const double stored = call_.pass == BS_UPDAT ? filter_weights_ : tiling_.weight_count * taps_;
    const double group_bytes =
        stored / std::max<double>(tiling_.weight_count, 1) * grouping.most_weights * kernels_.real_bytes;
    const double fetch = kWeightFetch * (plane_bytes(shape, grouping) + group_bytes > 0.7 * cache_bytes() ? 1 : 0.2);
    if (call_.pass == BS_UPDAT) {
      if (bands == 1) return {weight_cycles_, true};
      return {stored * (bands * fetch + 2 * shares * kWeightFetch) + weight_cycles_ * (winograd_ ? bands / 2 : 1),
              false};
    }
    // Past several caches' worth, they come from memory. A panel that overflows the cache is fetched for every chunk.
    const double distance = stored * kernels_.real_bytes > 8 * cache_bytes() ? 2 : 1;
    const double panel_bytes = tiling_.most_panel_weights * taps_ * kernels_.real_bytes;
    const double refetched =
        panel_bytes > 0.3 * cache_bytes() ? bands * stored * kWeightFetch * std::ceil(shape.result_vectors / 6.0) : 0;
    const double shared = weight_cycles_ + stored * distance * (2 * kWeightFetch + (bands - 1) * fetch);
    const double own = bands * (winograd_ ? 1 : phases_) * weight_cycles_ + (bands - 1) * filter_weights_ * fetch;
    return {refetched + std::min(own, shared), own < shared};
  }

  // One band, for all groups.
  double band_cycles(const BandShape& shape, double vectors, const Grouping& grouping) const {
    const double groups = grouping.groups.size(), weights = tiling_.weight_count * taps_;
    const double source_vectors = shape.boxes * shape.box_size / shape.lanes;

    // Channels last, a group reads whole windows, and a few cache lines of a pixel come slower than many.
    const double packed =
        call_.layout == BS_CHANNELS_LAST ? (grouping.window_count + groups / 2) * shape.lanes : grouping.source_count;
    double cycles = kPackVector * (packed * source_vectors + results_ * phases_ * vectors);
    cycles += groups * (kTask + kMapSlot * shape.lanes * (source_vectors + phases_ * vectors));
    if (winograd_) cycles += kTransformVector * (grouping.source_count * source_vectors + results_ * rows() * vectors);
    cycles += weights * kFma * vectors;
    if (call_.pass == BS_UPDAT) {
      cycles += weights * kLaneSum * std::ceil(vectors / correlate_vectors(kernels_));
    } else {
      // Each pass over the weights is bound by its loads, unless it has three vectors to work on.
      cycles += weights * kFma * (std::ceil(shape.result_vectors / 3.0) * 3 - shape.result_vectors) / 3;
      cycles += kTileStart * results_ * (winograd_ ? rows() : phases_) * vectors;
    }
    // Planes that outgrow the cache hurt the filter gradient less, as it reads them in long runs.
    return cycles * (1 + (call_.pass == BS_UPDAT ? 0.1 : 0.5) *
                             std::log2(std::max(plane_bytes(shape, grouping) / (kCacheShare * cache_bytes()), 1.0)));
  }

  const ChannelTiling& tiling_;
  std::array<AxisTaps, 3> image_;
  const Kernels& kernels_;
  const Problem& call_;
  const Winograd* const winograd_;
  std::array<std::vector<BandAxis>, 3> options_;
  double taps_ = 1, phases_ = 1, filter_weights_ = 1, weight_cycles_, results_;
};

bool suits(const WinogradSize& size, const std::array<AxisTaps, 3>& image, const ChannelTiling& tiling) {
  double terms = 1;
  for (const Tile& tile : tiling.tiles) terms = std::max<double>(terms, tile.feeds);
  for (const AxisTaps& axis : {image[0], image[2]}) {
    const auto is_earlier = [](const AxisTaps::Tap& a, const AxisTaps::Tap& b) { return a.index < b.index; };
    if (axis.row.result_step > 1 || axis.taps.size() != size_t(axis.row.filter_size)) return false;
    if (!std::is_sorted(axis.taps.begin(), axis.taps.end(), is_earlier)) return false;
    terms *= axis.taps.size();
  }
  return image[1].is_contiguous() && image[1].row.filter_size == size.taps &&
         size.error_gain * std::sqrt(terms) <= kMostErrorGain;
}

}  // namespace

std::vector<int64_t> part_lengths(int64_t size, int64_t shortest, int64_t longest) {
  std::vector<int64_t> lengths;
  for (int64_t parts = 1;; parts += std::max<int64_t>((int64_t{1} << bit_length(parts)) / 4, 1)) {
    const int64_t length = ceil_div(size, parts);
    if (length <= longest && (lengths.empty() || length < lengths.back())) lengths.push_back(length);
    if (length <= shortest) return lengths;
  }
}

int64_t correlate_vectors(const Kernels& kernels) {
  return kCorrelatedBytes / (kernels.tile_rows * kernels.lanes * kernels.real_bytes);
}

Choice choose(const ChannelTiling& tiling, const ImageGrid& grid, const Kernels& kernels, const Problem& call,
              int32_t threads, Algorithm setting) {
  const std::array<AxisTaps, 3> image{AxisTaps(grid, 0), AxisTaps(grid, 1), AxisTaps(grid, 2)};
  std::list<Search> searches;
  searches.emplace_back(tiling, image, kernels, call, nullptr);
  for (const Winograd& winograd : kernels.winograds) {
    if ((setting == Algorithm::kFastest || setting == Algorithm::kWinograd) && suits(winograd.size, image, tiling))
      searches.emplace_back(tiling, image, kernels, call, &winograd);
  }

  const Search* search = nullptr;
  Candidate best;
  for (const Search& other : searches) {
    const Candidate candidate = other.best(kNominalThreads);
    const bool must_win = setting == Algorithm::kWinograd && search == &searches.front() && candidate.grouping;
    if (candidate.cycles < best.cycles || must_win) search = &other, best = candidate;
  }
  if (!search) fail(BS_OUT_OF_MEMORY, "the smallest band of this layer needs over 2^31 elements of scratch");
  // The threads have no say in what decides the rounding: the algorithm, and the bands of the filter gradient.
  if (call.pass != BS_UPDAT) return search->choice(search->best(threads), best.work);
  Candidate regrouped;
  search->consider(best.axes, best.samples, threads, regrouped);
  return search->choice(regrouped, best.work);
}

}  // namespace blocksparse::cpu
