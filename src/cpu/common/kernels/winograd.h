// Winograd's transforms along one axis: results = A' ((G filter) * (B' sources)), and its transpose for the
// filter gradient. The points are pairs +p and -p, zero if one more is needed, and infinity. In each pair's two rows
// the even terms are equal and the odd ones opposite, which halves the work.
#pragma once

#include "cpu/common/kernels/elements.h"
#include "cpu/common/winograd.h"

namespace blocksparse::cpu {
namespace {

// At batch 1 weights come from memory, too slowly for the processor's own prefetching.
constexpr int kWeightsAhead = 1024;

template <int kPoints, int kColumns>
struct Matrix {
  float at[kPoints][kColumns];
};

constexpr double point(const WinogradSize& size, int index) {
  return index / 2 < (size.points() - 1) / 2 ? size.pairs[index / 2] * (index % 2 ? -1 : 1) : 0;
}

// A or G: a polynomial's value at each point.
template <int kPoints, int kColumns>
constexpr Matrix<kPoints, kColumns> powers(const WinogradSize& size) {
  Matrix<kPoints, kColumns> matrix{};
  for (int row = 0; row < kPoints - 1; ++row) {
    double power = 1;
    for (int column = 0; column < kColumns; ++column, power *= point(size, row)) matrix.at[row][column] = power;
  }
  matrix.at[kPoints - 1][kColumns - 1] = 1;
  return matrix;
}

// B': the coefficients of each point's Lagrange polynomial.
template <int kPoints>
constexpr Matrix<kPoints, kPoints> lagrange(const WinogradSize& size) {
  Matrix<kPoints, kPoints> matrix{};
  for (int row = 0; row < kPoints; ++row) {
    double coefficients[kPoints] = {1}, scale = 1;
    for (int other = 0; other < kPoints - 1; ++other) {
      if (other == row) continue;
      for (int i = kPoints - 1; i >= 0; --i) {
        coefficients[i] = (i > 0 ? coefficients[i - 1] : 0) - coefficients[i] * point(size, other);
      }
      if (row < kPoints - 1) scale *= point(size, row) - point(size, other);
    }
    for (int i = 0; i < kPoints; ++i) matrix.at[row][i] = coefficients[i] / scale;
  }
  return matrix;
}

// Starting from minus zero lets the compiler drop the first addition.
BS_INLINE Floats empty_sum() { return -Floats{}; }

BS_INLINE void add_term(Floats& sum, float coefficient, Floats value) {
  if (coefficient != 0) sum += coefficient * value;
}

template <int kPoints, int kColumns>
BS_INLINE void to_points(const Matrix<kPoints, kColumns>& matrix, const Floats* columns, Floats* points) {
  constexpr int kPaired = (kPoints - 1) / 2 * 2;
  BS_UNROLL for (int row = 0; row < kPoints; ++row) {
    if (row < kPaired && row % 2) continue;
    Floats sums[2] = {empty_sum(), empty_sum()};
    BS_UNROLL for (int i = 0; i < kColumns; ++i) add_term(sums[row < kPaired && i % 2], matrix.at[row][i], columns[i]);
    points[row] = sums[0] + sums[1];
    if (row < kPaired) points[row + 1] = sums[0] - sums[1];
  }
}

template <int kPoints, int kColumns>
BS_INLINE void from_points(const Matrix<kPoints, kColumns>& matrix, const Floats* points, Floats* columns) {
  constexpr int kPaired = (kPoints - 1) / 2 * 2;
  BS_UNROLL for (int i = 0; i < kColumns; ++i) {
    columns[i] = empty_sum();
    BS_UNROLL for (int row = 0; row < kPoints; ++row) {
      if (row < kPaired && row % 2) continue;
      const Floats value = row >= kPaired ? points[row]
                           : i % 2        ? points[row] - points[row + 1]
                                          : points[row] + points[row + 1];
      add_term(columns[i], matrix.at[row][i], value);
    }
  }
}

// Prefetches kAhead floats past each load, unless that is 0.
template <int kFrom, int kTo, bool kWholeVectors, bool kMayAdd = false, int kAhead = 0, typename Apply>
BS_INLINE void transform(const Transform& original, Apply apply) {
  const Transform job = original;
  const int64_t from_step = job.from.vector_step ? job.from.vector_step : kFloats;
  const int64_t to_step = job.to.vector_step ? job.to.vector_step : kFloats;
  for (int64_t part = 0; part < job.parts; ++part) {
    const float* from = static_cast<const float*>(job.from.start) + part * job.from.part_step;
    float* to = static_cast<float*>(job.to.start) + part * job.to.part_step;
    for (int64_t done = 0; done < job.length; done += kFloats, from += from_step, to += to_step) {
      const int width = kWholeVectors ? kLanes<float> : smaller<int64_t>(kLanes<float>, job.length - done);
      Floats before[kFrom], after[kTo];
      BS_UNROLL for (int i = 0; i < kFrom; ++i) {
        const float* row = from + i * job.from.row_step;
        if (kAhead) prefetch<false>(row, kAhead);
        before[i] = kWholeVectors ? in_register(load(row)) : load_first(row, width);
      }
      apply(before, after);
      BS_UNROLL for (int i = 0; i < kTo; ++i) {
        float* row = to + i * job.to.row_step;
        kWholeVectors ? store(row, after[i])
                      : store_first(row, kMayAdd && job.add ? after[i] + load_first(row, width) : after[i], width);
      }
    }
  }
}

template <int kIndex>
struct Winograd {
  static constexpr WinogradSize kSize = kWinogradSizes[kIndex];
  static constexpr int kPoints = kSize.points(), kResults = kSize.results, kTaps = kSize.taps;
  static constexpr auto kA = powers<kPoints, kResults>(kSize);
  static constexpr auto kG = powers<kPoints, kTaps>(kSize);
  static constexpr auto kB = lagrange<kPoints>(kSize);
};

// Gathers what make(Winograd<i>{}) gives for each size.
template <typename Make>
auto for_each_size(Make make) {
  BySize<decltype(make(Winograd<0>{}))> kernels;
  for_each_constant<kWinogradSizeCount>([&](auto index) { kernels.of[index] = make(Winograd<index>{}); });
  return kernels;
}

}  // namespace
}  // namespace blocksparse::cpu
