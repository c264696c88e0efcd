// The two register tiles of direct convolution.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/direct/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kStepsAhead = 256;
constexpr int kRoundSteps = 4;  // that share their prefetches

// The widest tile whose sums fit the registers beside its shorter edge and one more operand.
constexpr int tile_width(int rows, int most) {
  while (rows * most + smaller(rows, most) + 1 > kRegisters) --most;
  return most;
}

// A tile's part of a product.
template <typename Real>
struct Operands {
  BS_INLINE Operands(const Product& job, const RowTile& tile)
      : steps(int64_t{tile.feeds} * job.taps.count),
        sources(static_cast<const Real*>(job.sources)),
        offsets(job.offsets + tile.first_feed * job.live_taps + int64_t{job.taps.first} * tile.feeds),
        weights(static_cast<Real*>(job.weights) + int64_t{job.taps.first} * tile.feeds * tile.rows) {}

  int64_t steps;
  const Real* sources;
  const int32_t* offsets;
  Real* weights;
};

template <typename Real>
BS_INLINE Real* result_plane(const Product& job, const RowTile& tile, int row) {
  return static_cast<Real*>(job.results) + (tile.results[row] - job.first_channel) * job.result_plane_size;
}

// What a tile of so many steps is to fetch: the first address, and the way to each next one.
BS_INLINE Stretch take_share(Lookahead& lookahead, int64_t steps, const void* idle_address) {
  if (lookahead.next == lookahead.end) return {reinterpret_cast<uintptr_t>(idle_address), 0};
  Stretch& rest = *lookahead.next;
  const Stretch share{rest.start, lookahead.step_bytes};
  rest.start += steps * share.bytes;
  if ((rest.bytes -= steps * share.bytes) <= 0) ++lookahead.next;
  return share;
}

// In a folded vector each result has a span of lanes, one for each position. The weights come repeated, and each
// lane picks from its own repeat, since a shuffle within 128 bits is the cheapest.
struct ResultOfLane {
  static constexpr int pick(int i, int lanes) { return i / kFoldedRows * kFoldedRows + i / (lanes / kFoldedRows); }
};

template <int kRow>
struct SpanOfResult {
  static constexpr int pick(int i, int lanes) { return kRow * (lanes / kFoldedRows) + i % (lanes / kFoldedRows); }
};

// With kFolds, a folded vector follows the kVectors whole ones.
template <typename Real, int kRows, int kVectors, bool kFolds = false>
[[gnu::noinline]] void multiply_tile(const Product& job, const RowTile& tile, int first_pixel) {
  const Operands<Real> operands(job, tile);
  const Real *sources = opaque(operands.sources + first_pixel), *weights = operands.weights;
  const int32_t* end = operands.offsets + operands.steps;
  auto [ahead, ahead_step] = take_share(*job.lookahead, operands.steps, weights);
  Vector<Real> sums[kVectors * kRows], folded_sums{};
  BS_UNROLL for (auto& sum : sums) sum = Vector<Real>{};
  int64_t step = -operands.steps;
  const auto take_step = [&]() BS_INLINE_LAMBDA {
    const Real* source = opaque(sources + end[step++]);
    add_outer_product<kRows, kVectors, MultiplyAddInPlace>(
        sums, [=](int r) { return weights[r] - Vector<Real>{}; },
        [=](int v) { return load(source + v * kLanes<Real>); });
    if constexpr (kFolds) {
      const Floats all = repeated<kFoldedRows>(weights);
      MultiplyAddInPlace::add(folded_sums, shuffle<ResultOfLane>(all, all),
                              repeated<kFloats / kFoldedRows>(source + kVectors * kFloats));
    }
    weights += kRows;
    prefetch<false>(reinterpret_cast<const char*>(ahead), 0);
    ahead += ahead_step;
  };
  while (step % kRoundSteps != 0) take_step();
  while (step != 0) {
    // In a network at batch 1 both come from memory, too slowly for the processor's own prefetching.
    prefetch<false>(weights, kStepsAhead * kRows);
    prefetch<false>(end, step + kStepsAhead);
    BS_UNROLL for (int i = 0; i < kRoundSteps; ++i) take_step();
    weights = opaque(weights);
  }
  if constexpr (kFolds) {
    for_each_constant<kRows>([&](auto r) BS_INLINE_LAMBDA {
      store(result_plane<Real>(job, tile, r) + first_pixel + kVectors * kFloats,
            shuffle<SpanOfResult<r>>(folded_sums, folded_sums));
    });
  }
  BS_UNROLL for (int r = 0; r < kRows; ++r) {
    Real* result = result_plane<Real>(job, tile, r) + first_pixel;
    BS_UNROLL for (int v = 0; v < kVectors; ++v) store(result + v * kLanes<Real>, sums[v * kRows + r]);
  }
}

template <typename Real>
void multiply(const Product& job, const RowTile& tile) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) {
    constexpr int kRows = rows, kMost = tile_width(kRows, kColumnTileVectors);
    for (int done = 0, parts = (job.vectors + kMost - 1) / kMost; parts > 0; --parts) {
      const int vectors = parts == 1 ? job.vectors - done : (job.vectors - done) / parts;
      with_constant<kMost>(vectors, [&](auto count) {
        const int first_pixel = done * kLanes<Real>;
        if constexpr (kRows == kFoldedRows && count > 1 && foldable_positions(kLanes<Real>, sizeof(Real)) > 0) {
          if (parts == 1 && job.can_fold_last)
            return multiply_tile<Real, kRows, count - 1, true>(job, tile, first_pixel);
        }
        multiply_tile<Real, kRows, count>(job, tile, first_pixel);
      });
      done += vectors;
    }
  });
}

template <typename Real, int kRows>
[[gnu::noinline]] void correlate_tile(const Product& job, const RowTile& tile) {
  constexpr int kCount = kLanes<Real>, kColumns = tile_width(kRows, kRows <= 2 ? 9 : 6);
  const Operands<Real> operands(job, tile);
  const int64_t pixels = int64_t{job.vectors} * kCount;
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
    for (int64_t pixel = 0; pixel < pixels; pixel += kCount) {
      add_outer_product<kRows, kColumns>(
          sums, [&](int r) { return load(results[r] + pixel); }, [&](int c) { return load(sources[c] + pixel); });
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
void correlate(const Product& job, const RowTile& tile) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) { correlate_tile<Real, rows>(job, tile); });
}

}  // namespace

template <>
const ProductKernels& compiled<ProductKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Real = RealOf<decltype(element)>;
    return ProductKernels{multiply<Real>, correlate<Real>};
  });
}

}  // namespace blocksparse::cpu
