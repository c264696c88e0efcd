// The products of wide tiles whose feeds come in runs. A run needs one channel number, so nearly all that is left are
// its loads and products. It also knows which cache lines the next positions will want, and fetches just those.
#include "cpu/indirect/kernels/operands.h"

namespace blocksparse::cpu {
namespace {

constexpr int kWidth = kWideVectors * kFloats, kLine = 64 / sizeof(float), kPageFloats = 4096 / sizeof(float);

// With one tap, a run fetches the next positions' sources itself, and the lookahead has only the next weights to fetch.
// With more taps, a run fetches its own pixels' next line, and the lookahead takes the next buffer, in shorter steps.
template <int kRun, bool kHasOneTap>
constexpr int kLookaheadFeeds = kHasOneTap || kRun % 2 ? kRun : 2;
constexpr int kFeedsAhead = 12;

template <int kRun, int kHeight, bool kHasOneTap>
BS_INLINE void add_runs(Floats* sums, const char* const* pixels, const VectorTile& tile, const float* weights,
                        int64_t lead, uintptr_t& ahead, uintptr_t ahead_step) {
  const float* sources[kHeight];
  BS_UNROLL for (int p = 0; p < kHeight; ++p) sources[p] = reinterpret_cast<const float*>(pixels[p]);
  for (const int32_t *run = tile.feed_channels, *end = run + tile.feeds; run != end; run += kRun) {
    const int64_t channel = *run, next = opaque(channel + lead);
    BS_UNROLL for (int feed = 0; feed < kRun; ++feed) {
      if (feed % kLookaheadFeeds<kRun, kHasOneTap> == 0)
        prefetch<false>(reinterpret_cast<const char*>(ahead += ahead_step), 0);
      if (!kHasOneTap) prefetch<false>(weights, (feed + kFeedsAhead) * kWidth);
      if (kRun == kRunFeeds && feed < kHeight) prefetch<false>(sources[feed], next);
      add_outer_product<kHeight, kWideVectors, MultiplyAddInPlace>(
          sums, [&](int p) { return repeated<1>(sources[p] + channel + feed); },
          [=](int v) { return load(weights + feed * kWidth + v * kFloats); });
    }
    weights = opaque(weights + kRun * kWidth);
  }
}

// Takes kHeight positions through the tiles, as in wide.cc.
template <int kRun, int kHeight, bool kHasOneTap>
[[gnu::noinline]] void multiply_rows(const IndirectProduct& job, int first) {
  const Epilogue epilogue = *job.epilogue;
  // Pixels that lie pages apart may share a set of the first-level cache, and the next ones would push them out. Such a
  // long pixel is a stream of its own.
  const int64_t source_lead = !kHasOneTap                      ? kLine
                              : job.source_lead >= kPageFloats ? 2 * kLine
                                                               : kHeight * job.source_lead,
                result_lead = kHeight * job.lead;
  const uintptr_t to_residual =
      reinterpret_cast<uintptr_t>(epilogue.residual) - reinterpret_cast<uintptr_t>(job.result);
  const bool is_residual_apart = epilogue.residual && to_residual;
  const int taps = kHasOneTap ? 1 : job.buffer.taps;
  const char* const* pixels = job.buffer.sources + first;
  const auto result = [table = job.buffer.results + first](int p) { return reinterpret_cast<float*>(table[p]); };
  const auto residual = [=](int p) { return reinterpret_cast<const float*>(uintptr_t(result(p)) + to_residual); };
  uintptr_t ahead = job.lookahead->at;
  const uintptr_t ahead_step = job.lookahead->bytes_per_product * kHeight * kLookaheadFeeds<kRun, kHasOneTap> + 0.5f;

  for (const VectorTile *tile = job.tiles.rows, *end = tile + job.tiles.size; tile != end; ++tile) {
    const int64_t channel = tile->first_channel;
    BS_UNROLL for (int line = 0; line < kWidth; line += kLine) {
      BS_UNROLL for (int p = 0; p < kHeight; ++p) prefetch<true>(result(p), channel + line + result_lead);
      if (!is_residual_apart) continue;
      BS_UNROLL for (int p = 0; p < kHeight; ++p) prefetch<false>(residual(p), channel + line + result_lead);
    }
    Floats sums[kWideVectors * kHeight];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    const float* weights = weights_of(job, *tile, kWideVectors);
    for (int tap = 0; tap < taps; ++tap, weights += int64_t{tile->feeds} * kWidth) {
      add_runs<kRun, kHeight, kHasOneTap>(sums, pixels + tap * kBufferPositions, *tile, weights, source_lead, ahead,
                                          ahead_step);
    }
    BS_UNROLL for (int v = 0; v < kWideVectors; ++v) {
      const int64_t at = channel + v * kFloats;
      Finisher<float>::along_channels(epilogue, at)
          .finish<kHeight>(sums + v * kHeight,
                           [&](const float*, int p) BS_INLINE_LAMBDA { return load(residual(p) + at); });
    }
    BS_UNROLL for (int p = 0; p < kHeight; ++p) {
      float* to = result(p) + channel;
      BS_UNROLL for (int v = 0; v < kWideVectors; ++v) store(to + v * kFloats, sums[v * kHeight + p]);
    }
  }
  job.lookahead->at = ahead;
}

void multiply_runs(const IndirectProduct& job) {
  in_rows<wide_height(kWideVectors)>(job.buffer.positions, [&](auto height, int first) {
    job.buffer.taps == 1 ? multiply_rows<kRunFeeds, height, true>(job, first)
                         : multiply_rows<kRunFeeds, height, false>(job, first);
  });
}

void multiply_colours(const IndirectProduct& job) {
  in_rows<wide_height(kWideVectors)>(
      job.buffer.positions, [&](auto height, int first) { multiply_rows<kColours, height, false>(job, first); });
}

}  // namespace

template <>
const RunKernels& compiled<RunKernels, kThisIsa>(int32_t) {
  static constexpr RunKernels kKernels{multiply_runs, multiply_colours};
  return kKernels;
}

}  // namespace blocksparse::cpu
