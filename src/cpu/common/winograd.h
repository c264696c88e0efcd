// Winograd's minimal filtering along one axis. F(m, r) gets m results of r taps from m + r - 1 products, one at each
// "point" at which the sources and the weights are evaluated as polynomials.
#pragma once

#include <cstdint>

namespace blocksparse::cpu {

// F(results, taps). Its pairs of points are those that magnify rounding errors least. The gains are how much they do so
// in the worst result, and in the worst weight's gradient. A sum's error also grows with the root of its terms, so each
// algorithm limits that root times the gain.
struct WinogradSize {
  int32_t results, taps;
  double pairs[4], result_gain, gradient_gain;

  constexpr int32_t points() const { return results + taps - 1; }
  constexpr double error_gain(bool of_gradient) const { return of_gradient ? gradient_gain : result_gain; }
};

inline constexpr WinogradSize kWinogradSizes[] = {
    {1, 1, {}, 1, 1},
    {4, 2, {0.375, 1.25}, 2.1, 1.7},
    {7, 2, {0.5, 1, 2}, 8.1, 5.0},
    {8, 2, {0.25, 0.625, 1.125, 2.125}, 15.0, 8.3},
    {4, 3, {0.625, 1.5}, 2.9, 2.6},
    {5, 3, {0.3125, 0.875, 1.75}, 4.4, 3.6},
    {7, 3, {0.25, 0.625, 1.125, 2.25}, 12.2, 8.3},
    {8, 3, {0.4375, 0.75, 1.25, 2.5}, 20.0, 12.8},
    {4, 5, {0.5, 1, 2}, 5.5, 6.0},
    {5, 5, {0.25, 0.625, 1.125, 2.25}, 9.6, 9.6},
};
constexpr int kWinogradSizeCount = sizeof kWinogradSizes / sizeof *kWinogradSizes;

// Kernels for each of kWinogradSizes.
template <typename Kernels>
struct BySize {
  const Kernels& operator[](const WinogradSize& size) const { return of[&size - kWinogradSizes]; }

  Kernels of[kWinogradSizeCount];
};

// Multiplies rows of `length` floats by a small matrix, for each of some parts. It may work in place.
struct Transform {
  struct Rows {
    void* start;
    int64_t row_step, part_step;
    int64_t vector_step = 0;  // where a row's vectors do not lie end to end
  } from, to;
  int64_t parts, length;
  bool add;  // to the weights that are there
};

// For rows of whole vectors.
struct ImageTransforms {
  void (*sources_to_points)(const Transform&);
  void (*results_to_points)(const Transform&);
  void (*points_to_results)(const Transform&, float* canary);
};

}  // namespace blocksparse::cpu
