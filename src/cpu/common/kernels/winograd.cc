// The transforms of images that are already floats, so the same for every dtype.
#include "cpu/common/kernels/winograd.h"

namespace blocksparse::cpu {
namespace {

template <typename F>
void sources_to_points(const Transform& job) {
  transform<F::kPoints, F::kPoints, true>(job, [](const Floats* from, Floats* to) { to_points(F::kB, from, to); });
}

template <typename F>
void results_to_points(const Transform& job) {
  transform<F::kResults, F::kPoints, true>(job, [](const Floats* from, Floats* to) { to_points(F::kA, from, to); });
}

// Every point is a term of the first result or of the last, so those two tell of all.
template <typename F>
void points_to_results(const Transform& job, float* canary) {
  Floats seen = load(canary);
  transform<F::kPoints, F::kResults, true>(job, [&](const Floats* from, Floats* to) {
    from_points(F::kA, from, to);
    seen += (to[0] + to[F::kResults - 1]) * 0;
  });
  store(canary, seen);
}

}  // namespace

template <>
const BySize<ImageTransforms>& compiled<BySize<ImageTransforms>, kThisIsa>(int32_t) {
  static const auto kTable = for_each_size([](auto size) {
    using F = decltype(size);
    return ImageTransforms{sources_to_points<F>, results_to_points<F>, points_to_results<F>};
  });
  return kTable;
}

}  // namespace blocksparse::cpu
