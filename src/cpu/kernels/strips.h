// The register tiles of the in-place kernels.
#pragma once

#include "cpu/kernels/images.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/strip_weights.h"

namespace blocksparse::cpu {
namespace {

constexpr int kWideVectors = kRegisters == 32 ? 4 : 2;

// Addresses of more positions would not fit the integer registers, nor their lines one set of the cache.
constexpr int wide_height(int vectors) { return smaller(8, kMostSums / vectors); }

BS_INLINE float* weights_of(const StripProduct& job, const Strip& strip, int vectors) {
  return job.weights + strip.first_weight * job.live_taps + int64_t{job.first_tap} * strip.feeds * vectors * kFloats;
}

#ifdef __AVX512F__
// Each lane holds two bfloat16. Assembly spares a fourth build of all kernels for the sake of one instruction.
struct DotProductAdd {
  BS_INLINE static void add(Floats& sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};

void pair_weights(const StripWeights& job) {
  for (float* tap = job.weights; tap != job.weights + job.tap_count * job.tap_step; tap += job.tap_step) {
    for (int64_t first = 0; first < job.tap_step; first += 2 * job.feed_step) {
      for (int64_t i = 0; i < job.feed_step; i += kFloats) {
        const Words low = (Words)load(tap + first + i), high = (Words)load(tap + first + job.feed_step + i);
        store(tap + first / 2 + i, (Floats)(low >> 16 | high));
      }
    }
  }
}
#endif

template <typename Element, typename Step, int kVectors>
[[gnu::noinline]] void multiply_wide(const StripProduct& job, const Strip& strip) {
  constexpr int kHeight = wide_height(kVectors), kFeeds = sizeof(float) / sizeof(Element);
  const int32_t* end = strip.feed_channels + strip.feeds;
  const int last_width = strip.channel_count - (kVectors - 1) * kFloats;
  const auto width = [=](int v) { return v < kVectors - 1 ? kFloats : last_width; };
  uintptr_t ahead = job.lookahead->at;
  const uintptr_t ahead_step = job.lookahead->bytes_per_product * kHeight * kFeeds + 0.5f;
  for (int first = 0; first < job.chunk.positions; first += kHeight) {
    Floats sums[kVectors * kHeight];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    BS_UNROLL for (int i = 0; i < kVectors * kHeight; ++i) {
      prefetch<true>(reinterpret_cast<Element*>(job.chunk.results[first + i / kVectors]) + strip.first_channel,
                     i % kVectors * kFloats);
    }
    for (int tap = 0; tap < job.chunk.taps; ++tap) {
      const float* weights = weights_of(job, strip, kVectors) + int64_t{tap} * strip.feeds * kVectors * kFloats;
      const Element* sources[kHeight];
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        sources[p] = reinterpret_cast<const Element*>(job.chunk.sources[tap * kChunkPositions + first + p]);
      }
      for (int64_t feed = -strip.feeds; feed != 0; feed += kFeeds, weights = opaque(weights + kVectors * kFloats)) {
        const int64_t channel = end[feed];
        prefetch<false>(reinterpret_cast<const char*>(ahead += ahead_step), 0);
        add_outer_product<kHeight, kVectors, Step>(
            sums, [&](int p) { return load_bytes<float>(sources[p] + channel) - Floats{}; },
            [=](int v) { return load(weights + v * kFloats); });
      }
    }
    const Floats floor = activation_floor<float>(job.relu);
    BS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t channel = strip.first_channel + v * kFloats;
      const Floats bias = job.bias ? load_first(static_cast<const Element*>(job.bias) + channel, width(v)) : Floats{};
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        Element* to = reinterpret_cast<Element*>(job.chunk.results[first + p]) + channel;
        store_first(to, activate(sums[v * kHeight + p] + bias, floor), width(v));
      }
    }
  }
  job.lookahead->at = ahead;
}

template <int kVectors>
[[gnu::noinline]] void correlate_wide(const StripProduct& job, const Strip& strip) {
  constexpr int kHeight = wide_height(kVectors), kRow = kVectors * kFloats;
  const int positions = job.chunk.positions;
  // Side by side, the gradients spread over the sets of the cache.
  for (int p = 0; p < positions; ++p) {
    const float* from = reinterpret_cast<const float*>(job.chunk.results[p]) + strip.first_channel;
    BS_UNROLL for (int i = 0; i < kRow; i += kFloats) {
      store(job.gradients + p * kRow + i, load_first(from + i, smaller(kFloats, strip.channel_count - i)));
    }
  }
  for (int32_t first = 0; first < strip.feeds; first += kHeight) {
    const int count = smaller(kHeight, strip.feeds - first);
    int64_t channels[kHeight];  // a short last tile repeats a feed
    BS_UNROLL for (int f = 0; f < kHeight; ++f) channels[f] = strip.feed_channels[first + smaller(f, count - 1)];
    for (int tap = 0; tap < job.chunk.taps; ++tap) {
      Floats sums[kVectors * kHeight];
      BS_UNROLL for (auto& sum : sums) sum = Floats{};
      const char* const* end = job.chunk.sources + tap * kChunkPositions + positions;
      const float* gradient = job.gradients;
      for (int64_t p = -positions; p != 0; ++p, gradient = opaque(gradient + kRow)) {
        const auto* source = reinterpret_cast<const float*>(end[p]);
        add_outer_product<kHeight, kVectors>(
            sums, [&](int f) { return source[channels[f]] - Floats{}; },
            [=](int v) { return load(gradient + v * kFloats); });
      }
      float* to = weights_of(job, strip, kVectors) + (int64_t{tap} * strip.feeds + first) * kRow;
      BS_UNROLL for (int f = 0; f < kHeight; ++f) {
        if (f >= count) break;
        BS_UNROLL for (int v = 0; v < kVectors; ++v, to += kFloats) {
          store(to, job.add ? load(to) + sums[v * kHeight + f] : sums[v * kHeight + f]);
        }
      }
    }
  }
}

template <bool kCorrelates, typename Element = float, typename Step = MultiplyAdd>
void run_wide(const StripProduct& job) {
  for (const Strip* strip = job.strips.rows; strip != job.strips.rows + job.strips.size; ++strip) {
    with_constant<kWideVectors>((strip->channel_count + kFloats - 1) / kFloats, [&](auto vectors) {
      kCorrelates ? correlate_wide<vectors>(job, *strip) : multiply_wide<Element, Step, vectors>(job, *strip);
    });
  }
}

template <int kTurn>
struct Turned {
  static constexpr int pick(int i, int) { return i ^ kTurn; }
};

template <int kTurn>
BS_INLINE Floats turned(Floats values) {
  return shuffle<Turned<kTurn>>(values, values);
}

// Calls body(std::integral_constant<int, i>) for each i below kCount.
template <int kCount, typename Body>
BS_INLINE void for_each_constant(Body body) {
  if constexpr (kCount > 1) for_each_constant<kCount - 1>(body);
  body(std::integral_constant<int, kCount - 1>{});
}

// Each turn has sums of its own, in the lanes of the sources, so that lanes move only once, at the end.
template <typename Element, int kGroup>
[[gnu::noinline]] void multiply_diagonal(const StripProduct& original) {
  constexpr int kTurns = smaller(kGroup, kTileRows), kHeight = smaller(12, kMostSums / kTurns);
  const StripProduct job = original;
  const Floats floor = activation_floor<float>(job.relu);
  // A phase with no taps has no table of sources.
  const char* const* newest = job.chunk.taps ? job.chunk.sources + job.newest_tap * kChunkPositions : job.chunk.results;
  for (int first = 0; first < job.chunk.positions; first += kHeight) {
    for (const Strip* strip = job.strips.rows; strip != job.strips.rows + job.strips.size; ++strip) {
      const int64_t channel = strip->first_channel;
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        prefetch<false>(reinterpret_cast<const Element*>(newest[first + p]) + channel, job.lead);
        prefetch<true>(reinterpret_cast<const Element*>(job.chunk.results[first + p]) + channel, job.lead);
      }
      Floats totals[kHeight];
      for_each_constant<kGroup / kTurns>([&](auto round) BS_INLINE_LAMBDA {
        Floats sums[kHeight * kTurns];
        BS_UNROLL for (auto& sum : sums) sum = Floats{};
        const float* weights = weights_of(job, *strip, 1) + round * kTurns * kFloats;
        const char* const* sources = job.chunk.sources + first;
        for (int tap = job.chunk.taps; tap > 0; --tap, weights += kGroup * kFloats, sources += kChunkPositions) {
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
      const Floats bias = job.bias ? load(static_cast<const Element*>(job.bias) + channel) : Floats{};
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        store(reinterpret_cast<Element*>(job.chunk.results[first + p]) + channel, activate(totals[p] + bias, floor));
      }
    }
  }
}

template <typename Element, int kGroup>
[[gnu::noinline]] void correlate_diagonal(const StripProduct& original) {
  constexpr int kTurns = smaller(kGroup, kTileRows), kTaps = kMostSums / kTurns >= 9   ? 9
                                                             : kMostSums / kTurns >= 5 ? 5
                                                                                       : 3;
  const StripProduct job = original;
  for (const Strip* strip = job.strips.rows; strip != job.strips.rows + job.strips.size; ++strip) {
    const int64_t channel = strip->first_channel;
    for (int first = 0; first < job.chunk.taps; first += kTaps) {
      const int count = smaller(kTaps, job.chunk.taps - first);
      const char* const* sources = job.chunk.sources + first * kChunkPositions;
      for_each_constant<kGroup / kTurns>([&](auto round) BS_INLINE_LAMBDA {
        Floats sums[kTaps * kTurns];
        BS_UNROLL for (auto& sum : sums) sum = Floats{};
        for (int64_t p = 0; p < job.chunk.positions; ++p) {
          const Floats gradient = load(reinterpret_cast<const Element*>(job.chunk.results[p]) + channel);
          if (first == 0 && round == 0) {
            prefetch<false>(reinterpret_cast<const Element*>(sources[job.newest_tap * kChunkPositions + p]) + channel,
                            kFloats);
            prefetch<false>(reinterpret_cast<const Element*>(job.chunk.results[p]) + channel, kFloats);
          }
          Floats values[kTaps];  // a short last tile reads on into the spare taps of the table
          BS_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
            values[tap] = load(reinterpret_cast<const Element*>(sources[tap * kChunkPositions + p]) + channel);
          }
          for_each_constant<kTurns>([&](auto turn) BS_INLINE_LAMBDA {
            const Floats moved = turned<decltype(round)::value * kTurns + turn>(gradient);
            BS_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap * kTurns + turn] += values[tap] * moved;
          });
        }
        BS_UNROLL for (int i = 0; i < kTaps * kTurns; ++i) {
          if (i >= count * kTurns) break;
          float* to =
              weights_of(job, *strip, 1) + ((first + i / kTurns) * kGroup + round * kTurns + i % kTurns) * kFloats;
          store(to, job.add ? load(to) + sums[i] : sums[i]);
        }
      });
    }
  }
}

template <typename Element, bool kCorrelates>
void run_diagonal(const StripProduct& job) {
  with_constant<__builtin_ctz(kFloats) + 1>(__builtin_ctz(job.strips.rows->feeds) + 1, [&](auto bits) {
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

template <typename Element>
constexpr InPlaceKernels in_place_kernels() {
  InPlaceKernels kernels{};
  if constexpr (!std::is_same_v<Element, double>) {
    kernels = {{},
               {run_diagonal<Element, false>, run_diagonal<Element, true>},
               nullptr,
               nullptr,
               kWideVectors,
               pack_strip_weights<Element>,
               unpack_strip_weights<Element>,
               gather<Element>,
               scatter<Element>};
  }
  if constexpr (std::is_same_v<Element, float>) kernels.wide = {run_wide<false>, run_wide<true>};
#ifdef __AVX512F__
  if constexpr (std::is_same_v<Element, BFloat16>) {
    kernels.multiply_pairs = run_wide<false, BFloat16, DotProductAdd>;
    kernels.pair_weights = pair_weights;
  }
#endif
  return kernels;
}

}  // namespace
}  // namespace blocksparse::cpu
