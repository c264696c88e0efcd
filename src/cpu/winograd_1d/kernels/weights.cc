// Transforms packed weights, which are floats whatever the dtype.
#include "cpu/common/kernels/winograd.h"
#include "cpu/winograd_1d/kernels.h"

namespace blocksparse::cpu {
namespace {

template <typename F>
void weights_to_points(const Transform& job) {
  transform<F::kTaps, F::kPoints, false, false, kWeightsAhead>(
      job, [](const Floats* from, Floats* to) { to_points(F::kG, from, to); });
}

template <typename F>
void points_to_weights(const Transform& job) {
  transform<F::kPoints, F::kTaps, false, true>(job,
                                               [](const Floats* from, Floats* to) { from_points(F::kG, from, to); });
}

}  // namespace

template <>
const BySize<WeightTransforms>& compiled<BySize<WeightTransforms>, kThisIsa>(int32_t) {
  static const auto kTable = for_each_size([](auto size) {
    using F = decltype(size);
    if constexpr (F::kTaps > 1) return WeightTransforms{weights_to_points<F>, points_to_weights<F>};
    return WeightTransforms{};
  });
  return kTable;
}

}  // namespace blocksparse::cpu
