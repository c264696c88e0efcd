#include "cpu/choose.h"

#include <unistd.h>

#include <cmath>
#include <utility>

#include "core/arithmetic.h"

namespace blocksparse::cpu {
namespace {

// Rough costs in cycles. Only their proportions matter.
constexpr double kFma = 0.5;          // one vector by one weight
constexpr double kPackVector = 8;     // one vector of one channel, between tensor and plane
constexpr double kMapSlot = 2;        // working out where a slot lies
constexpr double kWeightFetch = 0.3;  // one weight that has left the second-level cache
constexpr double kLaneSum = 3;        // summing the lanes of one weight's gradient
constexpr double kTileStart = 2;      // one tile's start and end, for each of its rows and vectors
constexpr double kTask = 1500;
constexpr double kWakeThread = 30000;

constexpr int64_t kMostBandSlots = 8192;
constexpr int kNominalThreads = 4;

double cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 1 << 20;
}

// The lengths that cut `size` into 1, 2, 3, 4, 6, 8, 12... nearly equal parts.
std::vector<int64_t> band_lengths(int64_t size, int64_t shortest) {
  std::vector<int64_t> lengths;
  for (int64_t parts = 1;; parts += std::max<int64_t>((int64_t{1} << bit_length(parts)) / 4, 1)) {
    const int64_t length = ceil_div(size, parts);
    if (length <= kMostBandSlots && (lengths.empty() || length < lengths.back())) lengths.push_back(length);
    if (length <= shortest) return lengths;
  }
}

std::vector<BandAxis> band_axes(const AxisTaps& taps, bool innermost, int64_t lanes) {
  std::vector<BandAxis> axes;
  for (int64_t length : band_lengths(taps.positions, innermost ? 3 * lanes : 1)) {
    axes.emplace_back(taps, length, 2 * length + 2);
    // Lanes idle over a row's halo. Copies of the row, one for each tap, cost packing instead.
    if (innermost && axes.back().pitch > length && taps.taps.size() <= 16) axes.emplace_back(taps, length, 0);
  }
  return axes;
}

class CostModel {
 public:
  struct Candidate {
    std::array<const BandAxis*, 3> axes;
    int64_t samples;
    const Grouping* grouping;
    int64_t shares = 0;
    int32_t workers = 0;
    double cycles = INFINITY;
  };

  CostModel(const ChannelTiling& tiling, const std::array<AxisTaps, 3>& image, const Kernels& kernels,
            const bs_call& call)
      : tiling_(tiling), image_(image), kernels_(kernels), call_(call) {
    for (const AxisTaps& axis : image) {
      taps_ *= axis.taps.size();
      phases_ *= axis.row.result_step;
    }
    results_ = tiling.panels.back().first_channel + tiling.panels.back().channel_count;
  }

  // Tries every grouping with one shape of band.
  void consider(const std::array<const BandAxis*, 3>& axes, int64_t samples, int32_t threads, Candidate& best) const {
    const BandShape shape(axes, samples, kernels_.lanes);
    double bands = ceil_div(call_.batch, samples);
    for (const BandAxis* axis : axes) bands *= axis->count;
    // A short last band saves work only along the outermost axis that is cut.
    const int outer = axes[0]->length > 1 ? 0 : axes[1]->length > 1 ? 1 : 2;
    const double filled = double(image_[outer].positions) / (axes[outer]->count * axes[outer]->length);
    const double vectors = shape.result_vectors * (samples == 1 || shape.sample_stride < shape.strides[1] ? filled : 1);
    const double shares = call_.pass == BS_UPDAT ? gradient_shares(bands, vectors) : bands;

    for (const Grouping& grouping : tiling_.groupings) {
      if (double(grouping.most_sources) * (shape.boxes * shape.box_size + 4 * kernels_.lanes) > kMaxIndex) continue;
      const double groups = grouping.groups.size(), tasks = groups * shares;
      const double total = bands * band_cycles(shape, vectors, grouping);
      const double uneven = grouping.most_weights * groups / std::max<double>(tiling_.weight_count, 1);
      const double longest = total / (groups * bands) * std::ceil(bands / shares) * std::max(uneven, 1.0);
      const double workers = std::max(std::min({double(threads), tasks, std::floor(total / kWakeThread)}), 1.0);
      // Threads start at different times and run at different speeds, so the last task ends alone.
      const double rounds = std::ceil(tasks / workers) * total / tasks;
      const double cycles = workers == 1 ? total : std::max(rounds, longest) + longest / 8;
      if (cycles < best.cycles) best = {axes, samples, &grouping, int64_t(shares), int32_t(workers), cycles};
    }
  }

 private:
  // As many partial sums as stay cheap to keep and to add.
  double gradient_shares(double bands, double vectors) const {
    const double by_memory = (1 << 22) / std::max(tiling_.weight_count * taps_, 1.0);
    return std::max(std::floor(std::min({bands, 64.0, bands * vectors / 32, by_memory})), 1.0);
  }

  // One band, for all groups.
  double band_cycles(const BandShape& shape, double vectors, const Grouping& grouping) const {
    const double groups = grouping.groups.size(), weights = tiling_.weight_count * taps_;
    const double source_vectors = shape.boxes * shape.box_size / shape.lanes;
    const double plane_bytes = grouping.most_sources * source_vectors * shape.lanes * kernels_.real_bytes;
    const double weight_bytes = grouping.most_weights * taps_ * kernels_.real_bytes;

    // Channels last, a group reads whole windows, and a few cache lines of a pixel come slower than many.
    const double packed =
        call_.layout == BS_CHANNELS_LAST ? (grouping.window_count + groups / 2) * shape.lanes : grouping.source_count;
    double cycles = kPackVector * (packed * source_vectors + results_ * phases_ * vectors);
    cycles += groups * (kTask + kMapSlot * shape.lanes * (source_vectors + phases_ * vectors));
    cycles += weights * kFma * vectors;
    if (call_.pass == BS_UPDAT) {
      cycles += weights * kLaneSum * std::ceil(vectors / correlate_vectors(kernels_));
    } else {
      // Each pass over the weights is bound by its loads, unless it has three vectors to work on.
      cycles += weights * kFma * (std::ceil(shape.result_vectors / 3.0) * 3 - shape.result_vectors) / 3;
      cycles += kTileStart * results_ * phases_ * vectors;
    }
    cycles += weights * kWeightFetch * (plane_bytes + weight_bytes > 0.6 * cache_bytes() ? 1 : 0.25);
    return cycles * (1 + 0.3 * std::log2(std::max(plane_bytes / (0.4 * cache_bytes()), 1.0)));
  }

  const ChannelTiling& tiling_;
  const std::array<AxisTaps, 3>& image_;
  const Kernels& kernels_;
  const bs_call& call_;
  double taps_ = 1, phases_ = 1, results_;
};

}  // namespace

int64_t correlate_vectors(const Kernels& kernels) {
  return 20480 / (kernels.tile_rows * kernels.lanes * kernels.real_bytes);
}

Choice choose(const ChannelTiling& tiling, const ImageGrid& grid, const Kernels& kernels, const bs_call& call,
              int32_t threads) {
  std::array<AxisTaps, 3> image{AxisTaps(grid, 0), AxisTaps(grid, 1), AxisTaps(grid, 2)};
  const CostModel model(tiling, image, kernels, call);
  const auto depths = band_axes(image[0], false, kernels.lanes), heights = band_axes(image[1], false, kernels.lanes),
             widths = band_axes(image[2], true, kernels.lanes);

  CostModel::Candidate best{};
  for (int64_t samples : band_lengths(call.batch, 1)) {
    for (const BandAxis& z : depths) {
      for (const BandAxis& y : heights) {
        for (const BandAxis& x : widths) {
          if (samples * z.length * y.length * x.length > kMostBandSlots) continue;
          model.consider({&z, &y, &x}, samples, call.pass == BS_UPDAT ? kNominalThreads : threads, best);
        }
      }
    }
  }
  if (!best.grouping) fail(BS_OUT_OF_MEMORY, "the smallest band of this layer needs over 2^31 elements of scratch");
  if (call.pass == BS_UPDAT) {
    const CostModel::Candidate nominal = std::exchange(best, {});
    model.consider(nominal.axes, nominal.samples, threads, best);
  }
  return {best.grouping,
          Bands(image, {*best.axes[0], *best.axes[1], *best.axes[2]}, call.batch, best.samples, kernels.lanes),
          best.shares, best.workers};
}

}  // namespace blocksparse::cpu
