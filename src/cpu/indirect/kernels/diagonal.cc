// The products of diagonal tiles, and the moving of their weights.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/indirect/kernels/operands.h"

namespace blocksparse::cpu {
namespace {

template <int kTurn>
struct Turned {
  static constexpr int pick(int i, int) { return i ^ kTurn; }
};

template <int kTurn>
BS_INLINE Floats turned(Floats values) {
  return shuffle<Turned<kTurn>>(values, values);
}

// Each turn has sums of its own, in the lanes of the sources, so that lanes move only once, at the end.
template <typename Element, int kGroup>
[[gnu::noinline]] void multiply_diagonal(const IndirectProduct& original) {
  constexpr int kTurns = smaller(kGroup, kTileRows), kHeight = smaller(12, kMostSums / kTurns);
  const IndirectProduct job = original;
  // A phase with no taps has no table of sources.
  const char* const* newest =
      job.buffer.taps ? job.buffer.sources + job.newest_tap * kBufferPositions : job.buffer.results;
  for (int first = 0; first < job.buffer.positions; first += kHeight) {
    for (const VectorTile* tile = job.tiles.rows; tile != job.tiles.rows + job.tiles.size; ++tile) {
      const int64_t channel = tile->first_channel;
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        prefetch<false>(reinterpret_cast<const Element*>(newest[first + p]) + channel, job.lead);
        prefetch<true>(reinterpret_cast<const Element*>(job.buffer.results[first + p]) + channel, job.lead);
      }
      Floats totals[kHeight];
      for_each_constant<kGroup / kTurns>([&](auto round) BS_INLINE_LAMBDA {
        Floats sums[kHeight * kTurns];
        BS_UNROLL for (auto& sum : sums) sum = Floats{};
        const float* weights = weights_of(job, *tile, 1) + round * kTurns * kFloats;
        const char* const* sources = job.buffer.sources + first;
        for (int tap = job.buffer.taps; tap > 0; --tap, weights += kGroup * kFloats, sources += kBufferPositions) {
          add_outer_product<kTurns, kHeight>(
              sums, [=](int turn) { return load(weights + turn * kFloats); },
              [=](int p) { return load(reinterpret_cast<const Element*>(sources[p]) + channel); });
        }
        for_each_constant<kTurns>([&](auto turn) BS_INLINE_LAMBDA {
          constexpr int kTurn = decltype(round)::value * kTurns + turn;
          BS_UNROLL for (int p = 0; p < kHeight; ++p) {
            totals[p] = kTurn == 0 ? sums[p * kTurns] : totals[p] + turned<kTurn>(sums[p * kTurns + turn]);
          }
        });
      });
      store_results<Element, kHeight>(job, totals, first, channel, kFloats, job.lead);
    }
  }
}

template <typename Element, int kGroup>
[[gnu::noinline]] void correlate_diagonal(const IndirectProduct& original) {
  constexpr int kTurns = smaller(kGroup, kTileRows), kTaps = kMostSums / kTurns >= 9   ? 9
                                                             : kMostSums / kTurns >= 5 ? 5
                                                                                       : 3;
  const IndirectProduct job = original;
  for (const VectorTile* tile = job.tiles.rows; tile != job.tiles.rows + job.tiles.size; ++tile) {
    const int64_t channel = tile->first_channel;
    for (int first = 0; first < job.buffer.taps; first += kTaps) {
      const int count = smaller(kTaps, job.buffer.taps - first);
      const char* const* sources = job.buffer.sources + first * kBufferPositions;
      for_each_constant<kGroup / kTurns>([&](auto round) BS_INLINE_LAMBDA {
        Floats sums[kTaps * kTurns];
        BS_UNROLL for (auto& sum : sums) sum = Floats{};
        for (int64_t p = 0; p < job.buffer.positions; ++p) {
          const Floats gradient = load(reinterpret_cast<const Element*>(job.buffer.results[p]) + channel);
          if (first == 0 && round == 0) {
            prefetch<false>(reinterpret_cast<const Element*>(sources[job.newest_tap * kBufferPositions + p]) + channel,
                            kFloats);
            prefetch<false>(reinterpret_cast<const Element*>(job.buffer.results[p]) + channel, kFloats);
          }
          Floats values[kTaps];  // a short last tile reads on into the spare taps of the table
          BS_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
            values[tap] = load(reinterpret_cast<const Element*>(sources[tap * kBufferPositions + p]) + channel);
          }
          for_each_constant<kTurns>([&](auto turn) BS_INLINE_LAMBDA {
            const Floats moved = turned<decltype(round)::value * kTurns + turn>(gradient);
            BS_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap * kTurns + turn] += values[tap] * moved;
          });
        }
        BS_UNROLL for (int i = 0; i < kTaps * kTurns; ++i) {
          if (i >= count * kTurns) break;
          float* to =
              weights_of(job, *tile, 1) + ((first + i / kTurns) * kGroup + round * kTurns + i % kTurns) * kFloats;
          store(to, job.add ? load(to) + sums[i] : sums[i]);
        }
      });
    }
  }
}

template <typename Element, bool kCorrelates>
void run_diagonal(const IndirectProduct& job) {
  with_constant<__builtin_ctz(kFloats) + 1>(__builtin_ctz(job.tiles.rows->feeds) + 1, [&](auto bits) {
    constexpr int kGroup = 1 << (bits - 1);
    kCorrelates ? correlate_diagonal<Element, kGroup>(job) : multiply_diagonal<Element, kGroup>(job);
  });
}

template <typename Element>
void gather(const void* filter, const int32_t* indices, int32_t tap, float* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = load_one(static_cast<const Element*>(filter) + indices[i] + tap);
}

template <typename Element>
void scatter(const float* from, const int32_t* indices, int32_t tap, void* filter, int64_t count) {
  for (int64_t i = 0; i < count; ++i) store_one(static_cast<Element*>(filter) + indices[i] + tap, from[i]);
}

}  // namespace

template <>
const DiagonalKernels& compiled<DiagonalKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    if constexpr (std::is_same_v<Element, double>) {
      return DiagonalKernels{};
    } else {
      return DiagonalKernels{
          {run_diagonal<Element, false>, run_diagonal<Element, true>}, gather<Element>, scatter<Element>};
    }
  });
}

}  // namespace blocksparse::cpu
