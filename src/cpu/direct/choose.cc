#include "cpu/direct/choose.h"

#include <cmath>
#include <utility>

#include "cpu/common/costs.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kCorrelatedBytes = 20 << 10;
constexpr int64_t kMostBandPixels = 8192;
constexpr double kSlicesOfThread = 16;
// For a step of a tile of kFoldedRows, in vectors' worth of a taller tile's products. Fitted to ResNet-50's layers.
constexpr double kLowTileVector = 0.9, kLowTileOverhead = 0.6, kFoldSaving = 0.6;

std::vector<BandAxis> band_axes(const AxisTaps& taps, bool innermost, int64_t lanes, bool keeps_order) {
  std::vector<BandAxis> axes;
  for (int64_t length : part_lengths(taps.positions, innermost ? 3 * lanes : 1, kMostBandPixels)) {
    axes.emplace_back(taps, length, 2 * length + 2, keeps_order);
    // Lanes idle over a row's halo. Copies of the row, one for each tap, cost packing instead.
    if (innermost && axes.back().pitch > length && taps.taps.size() <= 16)
      axes.emplace_back(taps, length, 0, keeps_order);
  }
  return axes;
}

}  // namespace

int64_t correlated_vectors(const CommonKernels& kernels) {
  return kCorrelatedBytes / (kernels.tile_rows * kernels.lanes * kernels.real_bytes);
}

BandSearch::BandSearch(const Request& request, ImageAxes image, HeightTransform transform)
    : request_(request),
      call_(request.call),
      kernels_(request.common),
      tiling_(request.tiling<RangeTiling>()),
      image_(std::move(image)),
      transform_(transform),
      weights_(request.rows->weight_count),
      results_(request.grid.result_channels) {
  for (const AxisTaps& axis : request.taps->axes) filter_weights_ *= axis.taps.size();
  for (int axis = 0; axis < 3; ++axis) {
    taps_ *= image_[axis].taps.size();
    phases_ *= image_[axis].row.result_step;
    options_[axis] = band_axes(image_[axis], axis == 2, kernels_.lanes, transform_ && axis == 1);
  }
  const bool by_vectors =
      request.image.phase_count() == 1 && filter_weights_ >= 3 && request.rows->merged_feeds.empty();
  filter_weights_ *= weights_;
  weight_cycles_ = filter_weights_ * (by_vectors ? kPackWeight : kGatherWeight);
  if (transform_) weight_cycles_ += weights_ * taps_ * kTransformVector / kernels_.lanes;
  nominal_ = best(kNominalThreads);
}

BandChoice BandSearch::choose() const {
  Candidate chosen;
  if (call_.pass == BS_UPDAT) {  // its bands decide the rounding, so the threads may only change the groups
    consider(nominal_.axes, nominal_.samples, request_.threads, chosen);
  } else {
    chosen = best(request_.threads);
  }
  return {tiling_,
          chosen.grouping,
          transform_,
          Bands(transform_ ? std::make_shared<const ImageTaps>(image_) : request_.taps,
                {*chosen.axes[0], *chosen.axes[1], *chosen.axes[2]}, call_.batch, chosen.samples, kernels_.lanes),
          {int64_t(chosen.grouping->groups.size()), chosen.splits, chosen.workers, chosen.slices},
          chosen.has_private_weights};
}

BandSearch::Candidate BandSearch::best(int32_t threads) const {
  Candidate best;
  for (int64_t samples : part_lengths(call_.batch, 1, kMostBandPixels)) {
    for (const BandAxis& z : options_[0]) {
      if (transform_ && z.segments.size() > 1) continue;
      for (const BandAxis& y : options_[1]) {
        for (const BandAxis& x : options_[2]) {
          if (samples * z.length * y.length * x.length <= kMostBandPixels)
            consider({&z, &y, &x}, samples, threads, best);
        }
      }
    }
  }
  return best;
}

// Tries every grouping with one shape of band.
void BandSearch::consider(const std::array<const BandAxis*, 3>& axes, int64_t samples, int32_t threads,
                          Candidate& best) const {
  const BandShape shape(axes, samples, kernels_.lanes);
  double bands = ceil_div(call_.batch, samples);
  for (const BandAxis* axis : axes) bands *= axis->count;
  // A short last band saves work only if what is short lies outermost.
  const int outer = axes[0]->length > 1 ? 0 : axes[1]->length > 1 ? 1 : 2;
  const double filled = samples > 1 && shape.sample_stride >= shape.strides[outer] * axes[outer]->length
                            ? double(call_.batch) / round_up(call_.batch, samples)
                            : double(image_[outer].positions) / (axes[outer]->count * axes[outer]->length);
  const double vectors = shape.result_vectors * filled;
  const double splits = call_.pass == BS_UPDAT ? gradient_splits(bands, vectors) : bands;
  const double runs = runs_in_a_channel(axes, samples);

  for (const Grouping& grouping : tiling_->groupings) {
    if (double(grouping.most_sources) * (shape.boxes * shape.box_size + 4 * kernels_.lanes) > kMaxIndex) continue;
    const double groups = grouping.groups.size(), tasks = groups * splits;
    const auto [weight_cycles, has_private_weights] = weight_traffic(shape, grouping, bands, splits);
    const double packing = source_cycles(shape, grouping);
    const double total = bands * band_cycles(shape, vectors, runs, packing, grouping) + weight_cycles;
    const double uneven = grouping.most_weights * groups / std::max(weights_, 1.0);
    const double longest = total / (groups * bands) * std::ceil(bands / splits) * std::max(uneven, 1.0) / filled;
    const double most_slices = is_one_sweep(request_) && threads > 1 ? std::floor(tiling_->ranges.size() / groups) : 1;
    const double slices = std::min(std::ceil(kSlicesOfThread * threads / tasks), most_slices);
    auto [workers, cycles] = crew_for(total, tasks * slices, longest / slices, threads);
    // A thread that takes over some slices packs their sources again.
    if (workers > 1 && slices > 1) cycles += packing / groups * (1 - 1.0 / workers);
    if (cycles < best.cycles)
      best = {axes, samples, &grouping, int64_t(splits), int64_t(slices), workers, has_private_weights, cycles, total};
  }
}

// How many separate stretches of memory a band takes from each channel of a channels-first tensor.
double BandSearch::runs_in_a_channel(const std::array<const BandAxis*, 3>& axes, int64_t samples) const {
  if (call_.layout == BS_CHANNELS_LAST) return 0;
  if (axes[2]->count > 1) return double(samples) * axes[0]->length * axes[1]->length * transform_.points;
  return axes[1]->count > 1 ? samples * axes[0]->length : axes[0]->count > 1 ? samples : 0;
}

// As many split-K partial sums as stay cheap to keep and to add.
double BandSearch::gradient_splits(double bands, double vectors) const {
  const double by_memory = (1 << 22) / std::max(filter_weights_, 1.0);
  const double most = std::max(std::floor(std::min({bands, 64.0, bands * vectors * phases_ / 24, by_memory})), 1.0);
  return std::ceil(bands / std::ceil(bands / most));
}

double BandSearch::plane_bytes(const BandShape& shape, const Grouping& grouping) const {
  double pixels = double(grouping.most_sources) * shape.boxes * shape.box_size;
  if (call_.pass == BS_UPDAT)
    pixels += double(tiling_->widest_range) * shape.result_vectors * shape.lanes * transform_.points;
  return pixels * kernels_.real_bytes;
}

// The cycles of bringing the weights to all bands, or their gradients back, and whether tasks keep their own.
std::pair<double, bool> BandSearch::weight_traffic(const BandShape& shape, const Grouping& grouping, double bands,
                                                   double splits) const {
  const double stored = call_.pass == BS_UPDAT ? filter_weights_ : weights_ * taps_;
  const double group_bytes = stored / std::max(weights_, 1.0) * grouping.most_weights * kernels_.real_bytes;
  const double fetch = kWeightFetch * (plane_bytes(shape, grouping) + group_bytes > 0.7 * cache_bytes() ? 1 : 0.2);
  if (call_.pass == BS_UPDAT) {
    if (bands == 1) return {weight_cycles_, true};
    return {stored * (bands * fetch + 2 * splits * kWeightFetch) + weight_cycles_ * (transform_ ? bands / 2 : 1),
            false};
  }
  // Past several caches' worth, they come from memory. A channel range that overflows the cache is fetched for every
  // column tile.
  const double distance = stored * kernels_.real_bytes > 8 * cache_bytes() ? 2 : 1;
  const double range_bytes = tiling_->most_range_weights * taps_ * kernels_.real_bytes;
  const double refetched =
      range_bytes > 0.3 * cache_bytes()
          ? bands * stored * kWeightFetch * std::ceil(shape.result_vectors / double(kColumnTileVectors))
          : 0;
  const double shared = weight_cycles_ + stored * distance * (2 * kWeightFetch + (bands - 1) * fetch);
  const double own = bands * (transform_ ? 1 : phases_) * weight_cycles_ + (bands - 1) * filter_weights_ * fetch;
  return {refetched + std::min(own, shared), own < shared};
}

// Packing one band, for all groups.
double BandSearch::source_cycles(const BandShape& shape, const Grouping& grouping) const {
  const double groups = grouping.groups.size();
  // Channels last, a group reads whole windows, and a few cache lines of a pixel come slower than many.
  const double packed =
      call_.layout == BS_CHANNELS_LAST ? (grouping.window_count + groups / 2) * shape.lanes : grouping.source_count;
  const double of_vector = kPackVector * packed + kMapPixel * shape.lanes * groups +
                           (transform_ ? kTransformVector * grouping.source_count : 0);
  return of_vector * shape.boxes * shape.box_size / shape.lanes;
}

// How many vectors' worth of products a weight's passes over one band take.
double BandSearch::product_vectors(const BandShape& shape, double vectors) const {
  // A tile of the most rows is bound by its loads, unless it has three vectors to work on.
  const double tall = vectors + (round_up(shape.result_vectors, 3) - shape.result_vectors) / 3.0;
  // One of half as many takes a whole column tile at once, and shares each step's other instructions among its vectors.
  const double column_tiles = ceil_div(shape.result_vectors, kColumnTileVectors);
  const double low =
      kernels_.tile_rows > kFoldedRows ? kLowTileVector * vectors + kLowTileOverhead * column_tiles : tall;
  const double folded = can_fold_last(shape.result_pixels, kernels_) ? kFoldSaving : 0;
  const double share = tiling_->low_weight_count / std::max(weights_, 1.0);
  return share * (low - folded) + (1 - share) * tall;
}

// One band, for all groups.
double BandSearch::band_cycles(const BandShape& shape, double vectors, double runs, double packing,
                               const Grouping& grouping) const {
  const double groups = grouping.groups.size(), weights = weights_ * taps_;
  double cycles = packing + kPackVector * results_ * phases_ * vectors;
  cycles += groups * (kTask + kMapPixel * shape.lanes * phases_ * vectors);
  if (transform_) cycles += kTransformVector * results_ * transform_.points * vectors;
  if (call_.pass == BS_UPDAT) {
    cycles += weights * (kFma * vectors + kLaneSum * std::ceil(vectors / correlated_vectors(kernels_)));
  } else {
    cycles += weights * kFma * product_vectors(shape, vectors);
    cycles += kTileStart * results_ * (transform_ ? transform_.points : phases_) * vectors;
  }
  // Planes that outgrow the cache hurt the filter gradient less, as it reads them in long runs.
  cycles *= 1 + (call_.pass == BS_UPDAT ? 0.1 : 0.5) *
                    std::log2(std::max(plane_bytes(shape, grouping) / (kCacheFraction * cache_bytes()), 1.0));
  return cycles + kRunStart * runs * (grouping.source_count + results_);
}

}  // namespace blocksparse::cpu
