// The products of wide tiles.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/indirect/kernels/operands.h"

namespace blocksparse::cpu {
namespace {

#ifdef __AVX512F__
// Each lane holds two bfloat16. Assembly spares a fourth build of all kernels for the sake of one instruction.
struct DotProductAdd {
  BS_INLINE static void add(Floats& sum, Floats a, Floats b) {
    Floats copy = sum;  // given an element of an array, GCC stores it after each instruction
    asm("vdpbf16ps %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
    sum = copy;
  }
};

void pair_weights(const TileWeights& job) {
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

// A vector of a folded tile has 4 results.
constexpr int kFoldedFeeds = kFloats / 4;

void fold_weights(const TileWeights& job) {
  for (float* at = job.weights; at != job.weights + job.tap_count * job.tap_step; at += kFoldedFeeds * kFloats) {
    Floats feeds[kFoldedFeeds];
    BS_UNROLL for (int i = 0; i < kFoldedFeeds; ++i) feeds[i] = load(at + i * kFloats);
    interleave<kFoldedFeeds, kFloats>(feeds);
    BS_UNROLL for (int i = 0; i < kFoldedFeeds; ++i) store(at + i * kFloats, feeds[i]);
  }
}

// Takes kHeight positions through a run of tiles, so that their sources stay in the first-level cache and their results
// are written in order.
template <typename Element, typename Step, int kFold, int kVectors, int kHeight>
[[gnu::noinline]] void multiply_rows(const IndirectProduct& job, Table<VectorTile> tiles, int first) {
  constexpr int kFeeds = kFold * sizeof(float) / sizeof(Element), kResultVectors = kFold > 1 ? 1 : kVectors;
  uintptr_t ahead = job.lookahead->at;
  const uintptr_t ahead_step = job.lookahead->bytes_per_product * kHeight * kFeeds + 0.5f;
  for (const VectorTile* tile = tiles.rows; tile != tiles.rows + tiles.size; ++tile) {
    const int32_t* end = tile->feed_channels + tile->feeds;
    Floats sums[kVectors * kHeight];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    BS_UNROLL for (int i = 0; i < kResultVectors * kHeight; ++i) {
      prefetch<true>(reinterpret_cast<Element*>(job.buffer.results[first + i / kResultVectors]) + tile->first_channel,
                     i % kResultVectors * kFloats);
    }
    for (int tap = 0; tap < job.buffer.taps; ++tap) {
      const float* weights =
          weights_of(job, *tile, kResultVectors) + int64_t{tap} * tile->feeds * kResultVectors * kFloats;
      const Element* sources[kHeight];
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        sources[p] = reinterpret_cast<const Element*>(job.buffer.sources[tap * kBufferPositions + first + p]);
      }
      for (int64_t feed = -tile->feeds; feed != 0;
           feed += kFeeds, weights = opaque(weights + kFold * kResultVectors * kFloats)) {
        const int64_t channel = end[feed];
        prefetch<false>(reinterpret_cast<const char*>(ahead += ahead_step), 0);
        add_outer_product<kHeight, kVectors, Step>(
            sums, [&](int p) { return repeated<kFold>(sources[p] + channel); },
            [=](int v) { return load(weights + v * kFloats); });
      }
    }
    BS_UNROLL for (int p = 0; p < kHeight && kFold > 1; ++p) {
      Floats parts[kVectors];
      BS_UNROLL for (int v = 0; v < kVectors; ++v) parts[v] = sums[v * kHeight + p];
      sum_lanes<kVectors, kFold>(parts);
      sums[p] = parts[0];
    }
    BS_UNROLL for (int v = 0; v < kResultVectors; ++v) {
      const int width = v < kResultVectors - 1 ? kFloats : tile->channel_count - v * kFloats;
      store_results<Element, kHeight>(job, sums + v * kHeight, first, tile->first_channel + v * kFloats, width,
                                      kHeight * job.lead);
    }
  }
  job.lookahead->at = ahead;
}

template <typename Element, typename Step, int kFold = 1>
void multiply_wide(const IndirectProduct& job) {
  const auto vectors_of = [&](int64_t tile) { return (job.tiles[tile].channel_count * kFold + kFloats - 1) / kFloats; };
  for (int64_t start = 0, end = 0; start < job.tiles.size; start = end) {
    while (end < job.tiles.size && vectors_of(end) == vectors_of(start)) ++end;
    with_constant<(kFold > 1 ? kFold : kWideVectors)>(vectors_of(start), [&](auto vectors) {
      constexpr int kVectors = vectors;
      in_rows<wide_height(kVectors)>(job.buffer.positions, [&](auto height, int first) {
        multiply_rows<Element, Step, kFold, kVectors, height>(job, {job.tiles.rows + start, end - start}, first);
      });
    });
  }
}

// A step of the filter gradient is one position, or for dot products two neighbouring ones in each lane.
template <typename Element>
BS_INLINE Floats load_step(const char* const* pixels, int step, int positions, int64_t channel, int width) {
  const auto at = [=](int p) { return load_first(reinterpret_cast<const Element*>(pixels[p]) + channel, width); };
  if constexpr (sizeof(Element) == sizeof(float)) return at(step);
  return (Floats)((Words)at(2 * step) >> 16 | (Words)(2 * step + 1 < positions ? at(2 * step + 1) : Floats{}));
}

// Both operands are copied side by side first. Where they lie, all positions of a channel may share a set of the cache.
template <typename Element, typename Step, int kVectors>
[[gnu::noinline]] void correlate_tile(const IndirectProduct& job, const VectorTile& tile) {
  constexpr int kHeight = wide_height(kVectors), kRow = kVectors * kFloats, kSpan = sizeof(float) / sizeof(Element);
  constexpr int kPackedFeeds = kPackedRow - kFloats - (kPackedRow - kFloats) % kHeight;
  const int positions = job.buffer.positions, steps = (positions + kSpan - 1) / kSpan;
  float *const gradients = job.gradients, *const sources = gradients + steps * kRow;
  for (int step = 0; step < steps; ++step) {
    BS_UNROLL for (int i = 0; i < kRow; i += kFloats) {
      const int width = smaller(kFloats, tile.channel_count - i);
      store(gradients + step * kRow + i,
            load_step<Element>(job.buffer.results, step, positions, tile.first_channel + i, width));
    }
  }
  uintptr_t ahead[2] = {job.lookahead[0].at, job.lookahead[1].at}, ahead_steps[2];
  for (int i = 0; i < 2; ++i) ahead_steps[i] = job.lookahead[i].bytes_per_product * kHeight * kSpan + 0.5f;

  for (int tap = 0; tap < job.buffer.taps; ++tap) {
    const char* const* pixels = job.buffer.sources + tap * kBufferPositions;
    float* to = weights_of(job, tile, kVectors) + int64_t{tap} * tile.feeds * kRow;
    for (int32_t start = 0; start < tile.feeds; start += kPackedFeeds) {
      const int feeds = smaller(kPackedFeeds, tile.feeds - start);
      // A run of neighbours stores zeros past its end, which the next one overwrites.
      for (int first = 0, length; first < feeds; first += length) {
        const int32_t* channels = tile.feed_channels + start + first;
        const int most = smaller(kFloats, feeds - first);
        for (length = 1; length < most && channels[length] == channels[0] + length;) ++length;
        for (int step = 0; step < steps; ++step) {
          store(sources + step * kPackedRow + first, load_step<Element>(pixels, step, positions, channels[0], length));
        }
      }
      for (int first = 0; first < feeds; first += kHeight) {
        Floats sums[kVectors * kHeight];
        BS_UNROLL for (auto& sum : sums) sum = Floats{};
        const float* source = sources + first;
        for (const float* gradient = gradients; gradient != sources; gradient += kRow, source += kPackedRow) {
          BS_UNROLL for (int i = 0; i < 2; ++i) prefetch<false>(reinterpret_cast<char*>(ahead[i] += ahead_steps[i]), 0);
          add_outer_product<kHeight, kVectors, Step>(
              sums, [=](int f) { return repeated<1>(source + f); },
              [=](int v) { return load(gradient + v * kFloats); });
        }
        BS_UNROLL for (int f = 0; f < kHeight; ++f) {
          if (first + f >= feeds) break;
          BS_UNROLL for (int v = 0; v < kVectors; ++v, to += kFloats) {
            store(to, job.add ? load(to) + sums[v * kHeight + f] : sums[v * kHeight + f]);
          }
        }
      }
    }
  }
  for (int i = 0; i < 2; ++i) job.lookahead[i].at = ahead[i];
}

template <typename Element, typename Step>
void correlate_wide(const IndirectProduct& job) {
  for (const VectorTile* tile = job.tiles.rows; tile != job.tiles.rows + job.tiles.size; ++tile) {
    with_constant<kWideVectors>((tile->channel_count + kFloats - 1) / kFloats,
                                [&](auto vectors) { correlate_tile<Element, Step, vectors>(job, *tile); });
  }
}

}  // namespace

template <>
const WideKernels& compiled<WideKernels, kThisIsa>(int32_t dtype) {
  static constexpr WideKernels kFloat32{kWideVectors,
                                        {multiply_wide<float, MultiplyAdd>, correlate_wide<float, MultiplyAdd>},
                                        nullptr,
                                        kFoldedFeeds,
                                        multiply_wide<float, MultiplyAdd, kFoldedFeeds>,
                                        fold_weights},
      kNone{};
#ifdef __AVX512F__
  static constexpr WideKernels kBFloat16{
      kWideVectors, {multiply_wide<BFloat16, DotProductAdd>, correlate_wide<BFloat16, DotProductAdd>},
      pair_weights, 1,
      nullptr,      nullptr};
  if (dtype == BS_BFLOAT16) return kBFloat16;
#endif
  return dtype == BS_FLOAT32 ? kFloat32 : kNone;
}

}  // namespace blocksparse::cpu
