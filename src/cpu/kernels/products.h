// The two register tiles that do all the arithmetic.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

constexpr int kTileRows = kRegisters / 4 < 4 ? 4 : kRegisters / 4;
constexpr int kMultiplyVectors = 6;
constexpr int kMostSums = kRegisters == 32 ? 24 : 12;

// The widest tile whose sums fit the registers beside its shorter edge and one more operand.
constexpr int tile_width(int rows, int most) {
  while (rows * most + smaller(rows, most) + 1 > kRegisters) --most;
  return most;
}

struct MultiplyAdd {
  template <typename V>
  BS_INLINE static void add(V& sum, V a, V b) {
    sum += a * b;
  }
};

// sums[r][c] += row(r) * column(c), holding the shorter edge in registers and streaming the longer.
template <int kRows, int kColumns, typename Step = MultiplyAdd, typename V, typename Row, typename Column>
BS_INLINE void add_outer_product(V* sums, Row row, Column column) {
  if constexpr (kRows < kColumns) {
    V rows[kRows];
    BS_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = row(r);
    BS_UNROLL for (int c = 0; c < kColumns; ++c) {
      const V value = kRows > 1 ? in_register(column(c)) : column(c);
      BS_UNROLL for (int r = 0; r < kRows; ++r) Step::add(sums[c * kRows + r], rows[r], value);
    }
  } else {
    V columns[kColumns];
    BS_UNROLL for (int c = 0; c < kColumns; ++c) columns[c] = in_register(column(c));
    BS_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = kColumns > 1 ? in_register(row(r)) : row(r);
      BS_UNROLL for (int c = 0; c < kColumns; ++c) Step::add(sums[c * kRows + r], value, columns[c]);
    }
  }
}

// A tile's share of a product.
template <typename Real>
struct Operands {
  BS_INLINE Operands(const Product& job, const Tile& tile)
      : steps(int64_t{tile.feeds} * job.taps.count),
        sources(static_cast<const Real*>(job.sources)),
        offsets(job.offsets + tile.first_feed * job.live_taps + int64_t{job.taps.first} * tile.feeds),
        weights(static_cast<Real*>(job.weights) + tile.first_weight * job.live_taps +
                int64_t{job.taps.first} * tile.feeds * tile.rows) {}

  int64_t steps;
  const Real* sources;
  const int32_t* offsets;
  Real* weights;
};

template <typename Real>
BS_INLINE Real* result_plane(const Product& job, const Tile& tile, int row) {
  return static_cast<Real*>(job.results) + (tile.results[row] - job.first_channel) * job.result_plane_size;
}

template <typename Real, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Product& job, const Tile& tile, int first_slot) {
  const Operands<Real> operands(job, tile);
  const Real *sources = opaque(operands.sources + first_slot), *weights = operands.weights;
  const int32_t* end = operands.offsets + operands.steps;
  Vector<Real> sums[kVectors * kRows];
  BS_UNROLL for (auto& sum : sums) sum = Vector<Real>{};
  for (int64_t step = -operands.steps; step != 0; ++step, weights = opaque(weights + kRows)) {
    const Real* source = sources + end[step];
    add_outer_product<kRows, kVectors>(
        sums, [=](int r) { return weights[r] - Vector<Real>{}; },
        [=](int v) { return load(source + v * kLanes<Real>); });
  }
  BS_UNROLL for (int r = 0; r < kRows; ++r) {
    Real* result = result_plane<Real>(job, tile, r) + first_slot;
    BS_UNROLL for (int v = 0; v < kVectors; ++v) store(result + v * kLanes<Real>, sums[v * kRows + r]);
  }
}

template <typename Real>
void multiply(const Product& job, const Tile& tile) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) {
    constexpr int kRows = rows, kMost = tile_width(kRows, kMultiplyVectors);
    for (int done = 0, parts = (job.vectors + kMost - 1) / kMost; parts > 0; --parts) {
      const int vectors = parts == 1 ? job.vectors - done : (job.vectors - done) / parts;
      with_constant<kMost>(vectors,
                           [&](auto count) { multiply_tile<Real, kRows, count>(job, tile, done * kLanes<Real>); });
      done += vectors;
    }
  });
}

template <typename Real, int kRows>
[[gnu::noinline]] void correlate_tile(const Product& job, const Tile& tile) {
  constexpr int kCount = kLanes<Real>, kColumns = tile_width(kRows, kRows <= 2 ? 9 : 6);
  const Operands<Real> operands(job, tile);
  const int64_t slots = int64_t{job.vectors} * kCount;
  const Real* results[kRows];
  BS_UNROLL for (int r = 0; r < kRows; ++r) results[r] = result_plane<Real>(job, tile, r);

  for (int64_t step = 0; step < operands.steps; step += kColumns) {
    const int columns = smaller<int64_t>(kColumns, operands.steps - step);
    const Real* sources[kColumns];  // a short last tile repeats a column
    BS_UNROLL for (int c = 0; c < kColumns; ++c) {
      sources[c] = operands.sources + operands.offsets[step + smaller(c, columns - 1)];
    }
    Vector<Real> sums[kColumns * kRows];
    BS_UNROLL for (auto& sum : sums) sum = Vector<Real>{};
    for (int64_t slot = 0; slot < slots; slot += kCount) {
      add_outer_product<kRows, kColumns>(
          sums, [&](int r) { return load(results[r] + slot); }, [&](int c) { return load(sources[c] + slot); });
    }
    sum_lanes<kColumns * kRows, kCount>(sums);
    BS_UNROLL for (int first = 0; first < kColumns * kRows; first += kCount) {
      const int count = smaller(kCount, columns * kRows - first);
      if (count <= 0) break;
      Real* to = operands.weights + step * kRows + first;
      store_first(to, job.add ? load_first(to, count) + sums[first / kCount] : sums[first / kCount], count);
    }
  }
}

template <typename Real>
void correlate(const Product& job, const Tile& tile) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) { correlate_tile<Real, rows>(job, tile); });
}

template <typename Real>
void add(const void* terms, void* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const int width = smaller<int64_t>(kLanes<Real>, count - i);
    Real* sum = static_cast<Real*>(sums) + i;
    store_first(sum, load_first(sum, width) + load_first(static_cast<const Real*>(terms) + i, width), width);
  }
}

}  // namespace
}  // namespace blocksparse::cpu
