#include "gpu/tolerance.h"

#include <cmath>

namespace blocksparse::gpu {
namespace {

constexpr double kProductDeviation = 1.0 / 12;
// An error that grows with a sum must be allowed for the largest among billions of sums.
constexpr double kMostDeviations = 8;
constexpr double kTf32Rounding = 0x1p-10;  // cuDNN may truncate
// Room for the order of a sum and for cuDNN's transforms. In float32 it still tells tf32 from exact products.
constexpr double kFloat32Slack = 0x1p-13, kFloat64Slack = 0x1p-40;
// The tensor cores truncate, so their error grows with the length of a sum and not with its root. Long sums are split.
constexpr double kTruncationOfTerm = 0x1p-26, kMostTruncation = 0x1p-5;

double rounding_of(int32_t dtype) {
  return dtype == BS_FLOAT16 ? 0x1p-11 : dtype == BS_BFLOAT16 ? 0x1p-8 : dtype == BS_FLOAT32 ? 0x1p-24 : 0x1p-53;
}

// As a share of the deviation of a sum of so many terms.
double error_of_sum(const cuda::Request& request, double terms) {
  const Problem& problem = request.problem;
  if (problem.dtype == BS_FLOAT64) return kFloat64Slack;
  // cuDNN's sums are rounded before the epilogue, and so are the added weights of blocks that overlap.
  double early_rounding = problem.pass == BS_UPDAT ? 0 : rounding_of(problem.dtype);
  if (problem.dtype == BS_FLOAT32 && request.allow_tf32) early_rounding = kTf32Rounding;
  return kFloat32Slack + kMostDeviations * early_rounding + std::min(terms * kTruncationOfTerm, kMostTruncation);
}

}  // namespace

Tolerance::Tolerance(const cuda::Request& request, const bs_epilogue& epilogue)
    : relative(2 * rounding_of(request.problem.dtype)) {
  const Problem& problem = request.problem;
  const ChannelGrid& grid = request.plan.channel_grid(problem.pass);
  const ImageGrid& image = request.plan.image_grid(problem.pass);
  const double steepest = epilogue.activation == BS_LEAKY_RELU ? std::max(std::abs(epilogue.slope), 1.0) : 1;
  const auto allowed = [&](double terms) {
    return float(steepest * kProductDeviation * std::sqrt(terms + 1) * error_of_sum(request, terms));
  };
  if (problem.pass == BS_UPDAT) {
    absolute = {allowed(double(problem.batch) * image.result_positions())};
    return;
  }
  absolute.resize(grid.result_channels);
  for (const Item& item : grid.items) {
    for (const int32_t channel : grid.results.slice(item.first_result, item.result_count)) {
      absolute[channel] = allowed(double(item.feed_count) * image.taps());
    }
  }
}

}  // namespace blocksparse::gpu
