// The products of wide tiles.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/indirect/kernels/operands.h"

namespace blocksparse::cpu {
namespace {

constexpr int kWideVectors = kRegisters == 32 ? 4 : 2;

// Addresses of more positions would not fit the integer registers, nor their lines one set of the cache.
constexpr int wide_height(int vectors) { return smaller(8, kMostSums / vectors); }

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

template <typename Element, typename Step, int kVectors>
[[gnu::noinline]] void multiply_wide(const IndirectProduct& job, const VectorTile& tile) {
  constexpr int kHeight = wide_height(kVectors), kFeeds = sizeof(float) / sizeof(Element);
  const int32_t* end = tile.feed_channels + tile.feeds;
  const int last_width = tile.channel_count - (kVectors - 1) * kFloats;
  const auto width = [=](int v) { return v < kVectors - 1 ? kFloats : last_width; };
  uintptr_t ahead = job.lookahead->at;
  const uintptr_t ahead_step = job.lookahead->bytes_per_product * kHeight * kFeeds + 0.5f;
  for (int first = 0; first < job.buffer.positions; first += kHeight) {
    Floats sums[kVectors * kHeight];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    BS_UNROLL for (int i = 0; i < kVectors * kHeight; ++i) {
      prefetch<true>(reinterpret_cast<Element*>(job.buffer.results[first + i / kVectors]) + tile.first_channel,
                     i % kVectors * kFloats);
    }
    for (int tap = 0; tap < job.buffer.taps; ++tap) {
      const float* weights = weights_of(job, tile, kVectors) + int64_t{tap} * tile.feeds * kVectors * kFloats;
      const Element* sources[kHeight];
      BS_UNROLL for (int p = 0; p < kHeight; ++p) {
        sources[p] = reinterpret_cast<const Element*>(job.buffer.sources[tap * kBufferPositions + first + p]);
      }
      for (int64_t feed = -tile.feeds; feed != 0; feed += kFeeds, weights = opaque(weights + kVectors * kFloats)) {
        const int64_t channel = end[feed];
        prefetch<false>(reinterpret_cast<const char*>(ahead += ahead_step), 0);
        add_outer_product<kHeight, kVectors, Step>(
            sums, [&](int p) { return load_bytes<float>(sources[p] + channel) - Floats{}; },
            [=](int v) { return load(weights + v * kFloats); });
      }
    }
    BS_UNROLL for (int v = 0; v < kVectors; ++v) {
      store_results<Element, kHeight>(job, sums + v * kHeight, first, tile.first_channel + v * kFloats, width(v),
                                      kHeight * job.lead);
    }
  }
  job.lookahead->at = ahead;
}

template <int kVectors>
[[gnu::noinline]] void correlate_wide(const IndirectProduct& job, const VectorTile& tile) {
  constexpr int kHeight = wide_height(kVectors), kRow = kVectors * kFloats;
  const int positions = job.buffer.positions;
  // Side by side, the gradients spread over the sets of the cache.
  for (int p = 0; p < positions; ++p) {
    const float* from = reinterpret_cast<const float*>(job.buffer.results[p]) + tile.first_channel;
    BS_UNROLL for (int i = 0; i < kRow; i += kFloats) {
      store(job.gradients + p * kRow + i, load_first(from + i, smaller(kFloats, tile.channel_count - i)));
    }
  }
  for (int32_t first = 0; first < tile.feeds; first += kHeight) {
    const int count = smaller(kHeight, tile.feeds - first);
    int64_t channels[kHeight];  // a short last tile repeats a feed
    BS_UNROLL for (int f = 0; f < kHeight; ++f) channels[f] = tile.feed_channels[first + smaller(f, count - 1)];
    for (int tap = 0; tap < job.buffer.taps; ++tap) {
      Floats sums[kVectors * kHeight];
      BS_UNROLL for (auto& sum : sums) sum = Floats{};
      const char* const* end = job.buffer.sources + tap * kBufferPositions + positions;
      const float* gradient = job.gradients;
      for (int64_t p = -positions; p != 0; ++p, gradient = opaque(gradient + kRow)) {
        const auto* source = reinterpret_cast<const float*>(end[p]);
        add_outer_product<kHeight, kVectors>(
            sums, [&](int f) { return source[channels[f]] - Floats{}; },
            [=](int v) { return load(gradient + v * kFloats); });
      }
      float* to = weights_of(job, tile, kVectors) + (int64_t{tap} * tile.feeds + first) * kRow;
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
void run_wide(const IndirectProduct& job) {
  for (const VectorTile* tile = job.tiles.rows; tile != job.tiles.rows + job.tiles.size; ++tile) {
    with_constant<kWideVectors>((tile->channel_count + kFloats - 1) / kFloats, [&](auto vectors) {
      kCorrelates ? correlate_wide<vectors>(job, *tile) : multiply_wide<Element, Step, vectors>(job, *tile);
    });
  }
}

}  // namespace

template <>
const WideKernels& compiled<WideKernels, kThisIsa>(int32_t dtype) {
  static constexpr WideKernels kFloat32{kWideVectors, {run_wide<false>, run_wide<true>}, nullptr}, kNone{};
#ifdef __AVX512F__
  static constexpr WideKernels kBFloat16{
      kWideVectors, {run_wide<false, BFloat16, DotProductAdd>, nullptr}, pair_weights};
  if (dtype == BS_BFLOAT16) return kBFloat16;
#endif
  return dtype == BS_FLOAT32 ? kFloat32 : kNone;
}

}  // namespace blocksparse::cpu
