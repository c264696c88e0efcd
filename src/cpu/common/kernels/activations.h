// The activations, on vectors of reals. Each is within a few roundings of its argument's size, and keeps a NaN.
#pragma once

#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

// The normal distribution's tail beyond x >= 0 is exp(-x^2 / 2) * P(u) / (x + 4), with u = (x - 4) / (x + 4). `kTail`
// is P, highest power first. It interpolates at Chebyshev's nodes, from x = 0 to where the exponential underflows.
template <typename Real>
struct Precision;

template <>
struct Precision<float> {
  using Bits = uint32_t;
  static constexpr int kFractionBits = 23, kExpDegree = 7;
  static constexpr float kLeastExponent = -87;
  static constexpr float kTail[] = {-0.000115843637, 0.000211579292, 0.00157770926, -0.00352976018, -0.00753252098,
                                    0.0604068506,    -0.186522205,   0.387136705,   -0.607896636,   0.755285138};
};

template <>
struct Precision<double> {
  using Bits = uint64_t;
  static constexpr int kFractionBits = 52, kExpDegree = 13;
  static constexpr double kLeastExponent = -708;
  static constexpr double kTail[] = {
      -9.1847714516788677e-10, 1.9054838690700855e-10,  1.3858645871432277e-08, 1.4210966127840904e-08,
      -7.6447612766928081e-08, -1.5377766642286208e-07, 2.6389746266048705e-07, 1.0194512920716663e-06,
      -6.2534022610704388e-07, -5.9187378279470674e-06, 7.1511278917663597e-07, 3.5144139325825272e-05,
      -1.9078990454226582e-06, -0.00023109481145988956, 0.00013334425987699864, 0.0016308184412427659,
      -0.003479692362840292,   -0.0075401889655614517,  0.060396574890730165,   -0.18652185795969481,
      0.38713740074221825,     -0.60789664197189175,    0.75528513041575152};
};

template <typename Real>
struct Activations {
  using Reals = Vector<Real>;
  using Own = Precision<Real>;

  // Replaces `count` vectors by their activations. A new activation is one more case.
  static void apply(const Epilogue& epilogue, void* vectors, int32_t count) {
    const auto each = [=](auto function) BS_INLINE_LAMBDA {
      for (Reals *x = static_cast<Reals*>(vectors), *end = x + count; x != end; ++x) *x = function(*x);
    };
    switch (epilogue.activation) {
      case BS_ACTIVATION_COUNT:  // named, since a default would hide a missing case from the compiler
      case BS_LINEAR:
      case BS_RELU:
      case BS_RELU6:
        return;  // the Finisher clamps
      case BS_LEAKY_RELU:
        return each([slope = Real(epilogue.slope)](Reals x) { return x < 0 ? x * slope : x; });
      case BS_SILU:
        return each([](Reals x) { return x * sigmoid(x); });
      case BS_HARD_SILU:
        return each([](Reals x) { return x * (relu6(x + 3) * Real(1.0 / 6)); });
      case BS_GELU:
        return each([](Reals x) { return x * normal_cdf(x); });
    }
  }

  BS_INLINE static Reals all(Real value) { return value - Reals{}; }

  BS_INLINE static Reals relu6(Reals x) {
    x = x < 0 ? all(0) : x;
    return x > 6 ? all(6) : x;
  }

  template <int kDegree, int kPower = 0>
  BS_INLINE static Reals taylor_exp(Reals r, Real coefficient = 1) {
    if constexpr (kPower == kDegree) {
      return all(coefficient);
    } else {
      return taylor_exp<kDegree, kPower + 1>(r, coefficient / (kPower + 1)) * r + coefficient;
    }
  }

  // For x <= 0: 2^n exp(r), where n is the integer nearest to x / ln 2. Zero where it would be subnormal.
  BS_INLINE static Reals exp_of_negative(Reals x) {
    using Bits = Vector<typename Own::Bits>;
    // Adding this rounds to an integer, which then lies in the lowest bits.
    constexpr Real kRounder = 1.5 * (uint64_t{1} << Own::kFractionBits);
    // The first part of ln 2 is short enough that its product with n is exact.
    constexpr Real kLn2High = 0.693359375, kLn2Low = -2.1219444005469058e-4;
    const Reals shifted = x * Real(1.4426950408889634) + kRounder, n = shifted - kRounder;
    const Reals power = (Reals)(((Bits)shifted << Own::kFractionBits) + (Bits)all(1));
    return x < Own::kLeastExponent ? all(0) : power * taylor_exp<Own::kExpDegree>(x - n * kLn2High - n * kLn2Low);
  }

  BS_INLINE static Reals sigmoid(Reals x) {
    const Reals small = exp_of_negative(x < 0 ? x : -x);
    return (x < 0 ? small : all(1)) / (1 + small);
  }

  // From the tail, since (1 + erf) / 2 would cancel below zero.
  BS_INLINE static Reals normal_cdf(Reals x) {
    const Reals inverse = 1 / ((x < 0 ? -x : x) + 4), u = 1 - 8 * inverse;
    Reals polynomial{};
    BS_UNROLL for (const Real coefficient : Own::kTail) polynomial = polynomial * u + coefficient;
    const Reals tail = exp_of_negative(x * x * Real(-0.5)) * (polynomial * inverse);
    return x < 0 ? tail : 1 - tail;
  }
};

}  // namespace
}  // namespace blocksparse::cpu
