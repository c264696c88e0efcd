// The epilogue, activation(scale * sum + bias + residual). Every kernel that stores results passes its sums through a
// Finisher first, and rounds them as it stores.
#pragma once

#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

template <typename Element>
class Finisher {
  using Real = RealOf<Element>;
  using Reals = Vector<Real>;

 public:
  // For sums whose lanes are the channels from `first` on.
  BS_INLINE static Finisher along_channels(const Epilogue& epilogue, int64_t first) {
    return {epilogue, load(static_cast<const Real*>(epilogue.scale) + first),
            load(static_cast<const Real*>(epilogue.bias) + first)};
  }

  // For sums whose lanes are positions in one channel.
  BS_INLINE static Finisher along_positions(const Epilogue& epilogue, int64_t channel) {
    return {epilogue, static_cast<const Real*>(epilogue.scale)[channel] - Reals{},
            static_cast<const Real*>(epilogue.bias)[channel] - Reals{}};
  }

  // For sums that are not complete yet.
  BS_INLINE static Finisher none() {
    static constexpr Epilogue kNone{nullptr,   nullptr, -__builtin_inff(), __builtin_inff(), false, nullptr, nullptr,
                                    BS_LINEAR, 0};
    return {kNone, Reals{} + 1, Reals{}};
  }

  // Turns sums into results. read(tensor, i) loads what lies at the place of sums[i] in a tensor like the result.
  //
  // A scale, a bias and a ReLU or ReLU6 cost three instructions for each vector. The other activations are a call,
  // since a copy of each in every unrolled kernel would multiply the size of the code.
  template <int kCount, typename Read>
  BS_INLINE void finish(Reals* sums, Read read) const {
    BS_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = sums[i] * scale_ + bias_;
    if (__builtin_expect(epilogue_.has_more, false)) {
      if (const auto* residual = static_cast<const Element*>(epilogue_.residual)) {
        BS_UNROLL for (int i = 0; i < kCount; ++i) sums[i] += read(residual, i);
      }
      if (epilogue_.activate) {
        Reals copies[kCount];  // sums whose address is taken would leave the registers on every path
        BS_UNROLL for (int i = 0; i < kCount; ++i) copies[i] = sums[i];
        epilogue_.activate(epilogue_, copies, kCount);
        BS_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = copies[i];
      }
    }
    BS_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = sums[i] < floor_ ? floor_ : sums[i];  // a NaN passes
    if (epilogue_.ceiling == __builtin_inff()) return;
    const Reals ceiling = Real{epilogue_.ceiling} - Reals{};
    BS_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = sums[i] > ceiling ? ceiling : sums[i];
  }

 private:
  BS_INLINE Finisher(const Epilogue& epilogue, Reals scale, Reals bias)
      : epilogue_(epilogue), scale_(scale), bias_(bias), floor_(Real{epilogue.floor} - Reals{}) {}

  const Epilogue& epilogue_;
  const Reals scale_, bias_, floor_;
};

}  // namespace
}  // namespace blocksparse::cpu
