// Winograd's minimal filtering along one axis: results = A' ((G filter) * (B' sources)), and its transpose for the
// filter gradient. The points are pairs +p and -p, zero if one more is needed, and infinity. In each pair's two rows
// the even terms are equal and the odd ones opposite, which halves the work.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/images.h"

namespace blocksparse::cpu {
namespace {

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
BS_INLINE void spread(const Matrix<kPoints, kColumns>& matrix, const Floats* columns, Floats* points) {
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
BS_INLINE void collect(const Matrix<kPoints, kColumns>& matrix, const Floats* points, Floats* columns) {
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

template <int kFrom, int kTo, bool kWholeVectors, typename Apply>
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
        before[i] = kWholeVectors ? in_register(load(row)) : load_first(row, width);
      }
      apply(before, after);
      BS_UNROLL for (int i = 0; i < kTo; ++i) {
        float* row = to + i * job.to.row_step;
        kWholeVectors ? store(row, after[i])
                      : store_first(row, job.add ? after[i] + load_first(row, width) : after[i], width);
      }
    }
  }
}

template <typename Element, int kPoints, int kRows, bool kWhole>
BS_INLINE void spread_columns(const Matrix<kPoints, kRows>& matrix, const StripeTransform& job) {
  for (int64_t column = job.stripe.first_column; column < job.stripe.end_column; ++column) {
    Floats rows[kRows], points[kPoints];
    int64_t at = job.stripe.offset + column * job.column_step;
    BS_UNROLL for (int i = 0; i < kRows; ++i, at += job.row_step) {
      const auto* channels = static_cast<const Element*>(job.channels);
      prefetch<false>(channels, at + job.lead);
      rows[i] = Floats{};
      if (job.stripe.rows >> i & 1) rows[i] = kWhole ? load(channels + at) : load_first(channels + at, job.width);
    }
    spread(matrix, rows, points);
    BS_UNROLL for (int i = 0; i < kPoints; ++i) store(job.buffer + (column * kPoints + i) * kFloats, points[i]);
  }
}

template <typename Element, int kPoints, int kRows>
BS_INLINE void spread_stripe(const Matrix<kPoints, kRows>& matrix, const StripeTransform job) {
  const auto clear = [&](int64_t first, int64_t end) BS_INLINE_LAMBDA {
    for (float* to = job.buffer + first * kPoints * kFloats; first < end; ++first, to = opaque(to)) {
      BS_UNROLL for (int i = 0; i < kPoints; ++i, to += kFloats) store(to, Floats{});
    }
  };
  clear(0, job.stripe.first_column);
  clear(job.stripe.end_column, job.columns);
  if (job.width == kFloats) return spread_columns<Element, kPoints, kRows, true>(matrix, job);
  spread_columns<Element, kPoints, kRows, false>(matrix, job);
}

template <typename Element, int kPoints, int kRows, bool kPlain>
BS_INLINE void collect_columns(const Matrix<kPoints, kRows>& matrix, const StripeTransform job) {
  auto* channels = static_cast<Element*>(job.channels);
  const Floats bias = job.bias ? load_first(static_cast<const Element*>(job.bias), job.width) : Floats{};
  const Floats floor = activation_floor<float>(job.relu);
  for (int64_t column = job.stripe.first_column; column < job.stripe.end_column; ++column) {
    Floats points[kPoints], rows[kRows];
    BS_UNROLL for (int i = 0; i < kPoints; ++i) points[i] = load(job.buffer + (column * kPoints + i) * kFloats);
    collect(matrix, points, rows);
    int64_t at = job.stripe.offset + column * job.column_step;
    BS_UNROLL for (int i = 0; i < kRows; ++i, at += job.row_step) {
      prefetch<true>(channels, at + job.lead);
      if (!(job.stripe.rows >> i & 1)) continue;
      const Floats value =
          activate(rows[i] + (!kPlain && job.add ? load_first(channels + at, job.width) : bias), floor);
      kPlain ? store(channels + at, value) : store_first(channels + at, value, job.width);
    }
  }
}

template <int kIndex>
struct WinogradKernels {
  static constexpr WinogradSize kSize = kWinogradSizes[kIndex];
  static constexpr int kPoints = kSize.points(), kResults = kSize.results, kTaps = kSize.taps;
  static constexpr auto kA = powers<kPoints, kResults>(kSize);
  static constexpr auto kG = powers<kPoints, kTaps>(kSize);
  static constexpr auto kB = lagrange<kPoints>(kSize);

  static void spread_sources(const Transform& job) {
    transform<kPoints, kPoints, true>(job, [](const Floats* from, Floats* to) { spread(kB, from, to); });
  }
  static void spread_results(const Transform& job) {
    transform<kResults, kPoints, true>(job, [](const Floats* from, Floats* to) { spread(kA, from, to); });
  }
  static void spread_weights(const Transform& job) {
    transform<kTaps, kPoints, false>(job, [](const Floats* from, Floats* to) { spread(kG, from, to); });
  }
  static void collect_results(const Transform& job) {
    transform<kPoints, kResults, true>(job, [](const Floats* from, Floats* to) { collect(kA, from, to); });
  }
  static void collect_weights(const Transform& job) {
    transform<kPoints, kTaps, false>(job, [](const Floats* from, Floats* to) { collect(kG, from, to); });
  }

  template <typename Element>
  static void spread_source_stripe(const StripeTransform& job) {
    spread_stripe<Element>(kB, job);
  }
  template <typename Element>
  static void spread_result_stripe(const StripeTransform& job) {
    spread_stripe<Element>(kA, job);
  }
  template <typename Element>
  static void collect_stripe(const StripeTransform& job) {
    if (job.width == kFloats && !job.add) return collect_columns<Element, kPoints, kResults, true>(kA, job);
    collect_columns<Element, kPoints, kResults, false>(kA, job);
  }

  static void spread_weight_row(const WeightRow& original) {
    const WeightRow job = original;
    float* feed = job.taps;
    for (int64_t at = 0; at < job.length; at += kFloats, feed += job.feed_step) {
      Floats taps[kTaps] = {}, points[kPoints];
      for (int row = 0; row < job.rows; ++row) {
        BS_UNROLL for (int i = 0; i < kTaps; ++i) {
          taps[i] += job.row_factors[row] * load(feed + job.tap_offsets[row * kTaps + i]);
        }
      }
      spread(kG, taps, points);
      BS_UNROLL for (int i = 0; i < kPoints; ++i) store(job.points + i * job.point_step + at, points[i]);
    }
  }
  static void collect_weight_row(const WeightRow& original) {
    const WeightRow job = original;
    float* feed = job.taps;
    for (int64_t at = 0; at < job.length; at += kFloats, feed += job.feed_step) {
      Floats points[kPoints], taps[kTaps];
      BS_UNROLL for (int i = 0; i < kPoints; ++i) points[i] = load(job.points + i * job.point_step + at);
      collect(kG, points, taps);
      for (int row = 0; row < job.rows; ++row) {
        const float factor = job.row_factors[row];
        BS_UNROLL for (int i = 0; i < kTaps; ++i) {
          float* sum = feed + job.tap_offsets[row * kTaps + i];
          store(sum, load(sum) + factor * taps[i]);
        }
      }
    }
  }
};

template <typename Element, int kIndex, typename Own = WinogradKernels<kIndex>>
constexpr Winograd kWinograd{Own::kSize,
                             Own::spread_sources,
                             Own::spread_results,
                             Own::spread_weights,
                             Own::collect_results,
                             Own::collect_weights,
                             Own::template spread_source_stripe<Element>,
                             Own::template spread_result_stripe<Element>,
                             Own::template collect_stripe<Element>,
                             Own::spread_weight_row,
                             Own::collect_weight_row,
                             Own::kG.at[0]};

template <typename Element, std::size_t... kIndex>
constexpr Winograd kWinograds[] = {kWinograd<Element, kIndex>...};

template <typename Element, std::size_t... kIndex>
constexpr Table<Winograd> winograds(std::index_sequence<kIndex...>) {
  if constexpr (std::is_same_v<Element, double>) {
    return {};
  } else {
    return {kWinograds<Element, kIndex...>, sizeof...(kIndex)};
  }
}

}  // namespace
}  // namespace blocksparse::cpu
