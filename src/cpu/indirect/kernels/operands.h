// What wide and diagonal tiles find in the same way.
#pragma once

#include "cpu/common/kernels/epilogue.h"
#include "cpu/common/kernels/outer_product.h"
#include "cpu/indirect/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int kWideVectors = kRegisters == 32 ? 4 : 2;

// Addresses of more positions would not fit the integer registers, nor their lines one set of the cache.
constexpr int wide_height(int vectors) { return smaller(8, kMostSums / vectors); }

// Calls body(height, first) for tiles of two heights, which cover all but the shortest buffers exactly.
template <int kHeight, typename Body>
BS_INLINE void in_rows(int positions, Body body) {
  const int count = (positions + kHeight - 1) / kHeight;
  int first = 0;
  for (int tall = positions - count * (kHeight - 1); tall > 0; --tall, first += kHeight) {
    body(std::integral_constant<int, kHeight>{}, first);
  }
  for (; first < positions; first += kHeight - 1) body(std::integral_constant<int, kHeight - 1>{}, first);
}

BS_INLINE float* weights_of(const IndirectProduct& job, const VectorTile& tile, int vectors) {
  return job.weights + tile.first_weight * job.live_taps + int64_t{job.first_tap} * tile.feeds * vectors * kFloats;
}

// Finishes and stores `width` channels of the kHeight positions from `first` on. The residual is fetched `lead`
// elements ahead.
template <typename Element, int kHeight>
BS_INLINE void store_results(const IndirectProduct& job, Floats* sums, int first, int64_t channel, int width,
                             int64_t lead) {
  const auto result = [&](int p) { return reinterpret_cast<Element*>(job.buffer.results[first + p]) + channel; };
  const auto finisher = Finisher<Element>::along_channels(*job.epilogue, channel);
  finisher.template finish<kHeight>(sums, [&](const Element* tensor, int p) BS_INLINE_LAMBDA {
    const Element* from = tensor + (result(p) - static_cast<const Element*>(job.result));
    prefetch<false>(from, lead);
    return load_first(from, width);
  });
  BS_UNROLL for (int p = 0; p < kHeight; ++p) store_first(result(p), sums[p], width);
}

}  // namespace
}  // namespace blocksparse::cpu
