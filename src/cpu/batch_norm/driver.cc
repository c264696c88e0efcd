// Each direction is two sweeps over the images: one for each channel's totals, and one that writes the result.
//
// The tiles depend on the shape alone, and their totals are added in order, in double. So the bits do not depend on the
// threads, and the error does not grow with the batch.
#include <cmath>

#include "core/error.h"
#include "cpu/batch_norm/kernels.h"
#include "cpu/common/isa.h"
#include "cpu/common/parallel.h"
#include "cpu/common/parts.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kTileRows = 256, kTileChannels = 256;
constexpr int64_t kLeastElements = 1 << 16;  // that are worth waking a thread for

const bs_batch_norm& checked(const bs_batch_norm* norm) {
  require(norm, "the batch norm is null");
  require(norm->rows >= 0 && norm->channels > 0, "a batch norm needs channels, and no negative rows; got ", norm->rows,
          " rows of ", norm->channels);
  checked_product("the size of the sums in bytes", {norm->rows, norm->channels, sizeof(float)});
  require(norm->epsilon >= 0, "epsilon must not be negative, got ", norm->epsilon);
  require(norm->activation == BS_LINEAR || norm->activation == BS_RELU || norm->activation == BS_RELU6,
          "the activation of a batch norm in training must be linear, relu or relu6");
  require(norm->gamma && norm->beta && norm->mean && norm->variance && (norm->sums || !norm->rows),
          "the sums or a vector of the batch norm is null");
  check_threads(norm->threads);
  return *norm;
}

class BatchNorm {
 public:
  explicit BatchNorm(const bs_batch_norm& norm)
      : norm_(norm),
        kernels_(current_isa().kernels<BatchNormKernels>(BS_FLOAT32)),
        row_tiles_(ceil_div(norm.rows, kTileRows)),
        padded_(round_up(norm.channels, kLineFloats)),
        totals_(2 * row_tiles_ * padded_),
        centres_(row_tiles_ * padded_),
        mean_(padded_),
        scale_(padded_),
        beta_(padded_),
        slope_(padded_),
        shift_(padded_) {}

  void forward() {
    require(norm_.output || !norm_.rows, "the output is null");
    for_each_tile([&](const NormTile& tile) { kernels_.total_moments(tile, norm_); });
    combine_moments();
    fold_vectors();
    for_each_tile([&](const NormTile& tile) { kernels_.normalise(tile, norm_); });
  }

  void backward(const bs_batch_norm_gradients& gradients) {
    const bool has_images = gradients.output && gradients.sums && (norm_.output || !gradients.residual);
    require(gradients.gamma && gradients.beta && (has_images || !norm_.rows), "a gradient or the output is null");
    fold_vectors();
    for_each_tile([&](const NormTile& tile) { kernels_.total_gradients(tile, norm_, gradients); });
    const auto plain = add_over_tiles([&](int64_t tile, int64_t channel) { return totals(tile, 0)[channel]; });
    const auto weighted = add_over_tiles([&](int64_t tile, int64_t channel) { return totals(tile, 1)[channel]; });
    for (int64_t channel = 0; channel < norm_.channels; ++channel) {
      // An empty batch has no variance, and yet its gradients are zero.
      const double inverse = norm_.rows ? inverse_deviation(channel) : 0;
      gradients.beta[channel] = plain[channel];
      gradients.gamma[channel] = weighted[channel] * inverse;
      shift_[channel] = -scale_[channel] * plain[channel] / norm_.rows;
      slope_[channel] = -scale_[channel] * weighted[channel] * inverse * inverse / norm_.rows;
    }
    for_each_tile([&](const NormTile& tile) { kernels_.gradient_of_sums(tile, norm_, gradients); });
  }

 private:
  int64_t rows_of(int64_t row_tile) const { return std::min(kTileRows, norm_.rows - row_tile * kTileRows); }
  float* totals(int64_t row_tile, int which) { return totals_.data() + (2 * row_tile + which) * padded_; }
  float* centre(int64_t row_tile) { return centres_.data() + row_tile * padded_; }
  double inverse_deviation(int64_t channel) const { return 1 / std::sqrt(norm_.variance[channel] + norm_.epsilon); }

  template <typename Visit>
  void for_each_tile(Visit visit) {
    const int64_t across = ceil_div(norm_.channels, kTileChannels), tasks = row_tiles_ * across;
    const int64_t workers =
        std::min<int64_t>({norm_.threads.count, tasks, norm_.rows * norm_.channels / kLeastElements});
    run_tasks(&norm_.threads, std::clamp<int64_t>(workers, 1, kMostThreads), tasks, [&](int, int64_t task) {
      const int64_t row_tile = task / across, first = task % across * kTileChannels;
      visit(NormTile{row_tile * kTileRows * norm_.channels + first,
                     rows_of(row_tile),
                     norm_.channels,
                     int32_t(std::min(kTileChannels, norm_.channels - first)),
                     {totals(row_tile, 0) + first, totals(row_tile, 1) + first},
                     centre(row_tile) + first,
                     &mean_[first],
                     &scale_[first],
                     &beta_[first],
                     norm_.activation == BS_LINEAR ? -INFINITY : 0,
                     norm_.activation == BS_RELU6 ? 6 : INFINITY,
                     &slope_[first],
                     &shift_[first]});
    });
  }

  template <typename Term>
  std::vector<double> add_over_tiles(Term term) const {
    std::vector<double> sums(norm_.channels);
    for (int64_t tile = 0; tile < row_tiles_; ++tile) {
      for (int64_t channel = 0; channel < norm_.channels; ++channel) sums[channel] += term(tile, channel);
    }
    return sums;
  }

  void combine_moments() {
    auto means = add_over_tiles([&](int64_t tile, int64_t channel) {
      return double(centre(tile)[channel]) * rows_of(tile) + totals(tile, 0)[channel];
    });
    for (double& mean : means) mean /= norm_.rows;
    const auto squares = add_over_tiles([&](int64_t tile, int64_t channel) {
      const double offset = centre(tile)[channel] - means[channel];
      return totals(tile, 1)[channel] + offset * (2.0 * totals(tile, 0)[channel] + offset * rows_of(tile));
    });
    for (int64_t channel = 0; channel < norm_.channels; ++channel) {
      norm_.mean[channel] = means[channel];
      norm_.variance[channel] = std::max(squares[channel] / norm_.rows, 0.0);  // a NaN passes
    }
  }

  // From the rounded moments, so that both directions agree on where the activation is flat.
  void fold_vectors() {
    for (int64_t channel = 0; channel < norm_.channels; ++channel) {
      mean_[channel] = norm_.mean[channel];
      scale_[channel] = norm_.gamma[channel] * inverse_deviation(channel);
      beta_[channel] = norm_.beta[channel];
    }
  }

  const bs_batch_norm& norm_;
  const BatchNormKernels& kernels_;
  const int64_t row_tiles_, padded_;
  std::vector<float> totals_;                               // [row tile][2][channel]
  std::vector<float> centres_;                              // [row tile][channel]
  std::vector<float> mean_, scale_, beta_, slope_, shift_;  // as in NormTile
};

}  // namespace
}  // namespace blocksparse::cpu

using namespace blocksparse;
using namespace blocksparse::cpu;

bs_status bs_batch_norm_forward(const bs_batch_norm* norm) {
  return guarded([&] { BatchNorm(checked(norm)).forward(); });
}

bs_status bs_batch_norm_backward(const bs_batch_norm* norm, const bs_batch_norm_gradients* gradients) {
  return guarded([&] {
    require(gradients, "the gradients are null");
    BatchNorm(checked(norm)).backward(*gradients);
  });
}
