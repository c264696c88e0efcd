// The products at Winograd's points, and the weights on their way there. All work on floats, whatever the dtype.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/common/kernels/winograd.h"
#include "cpu/winograd_2d/kernels.h"

namespace blocksparse::cpu {
namespace {

template <int kVectors, int kPatches>
[[gnu::noinline]] void multiply_patches(const PatchProduct& original, int first_patch) {
  const PatchProduct job = original;
  const int32_t* end = job.feed_offsets + job.feeds;
  const int64_t weight_vector_step = int64_t{job.feeds} * kFloats;
  for (int64_t point = 0, at = first_patch * kFloats; point < job.points; ++point, at += job.point_step) {
    const float *sources = opaque(job.sources + at), *weights = job.weights + point * job.weight_point_step;
    Floats sums[kVectors * kPatches];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    for (int64_t feed = -job.feeds; feed != 0; ++feed, weights = opaque(weights + kFloats)) {
      const float* source = opaque(sources + end[feed]);
      add_outer_product<kPatches, kVectors>(
          sums, [=](int p) { return source[p * kFloats] - Floats{}; },
          [=](int v) { return load(weights + v * weight_vector_step); });
    }
    BS_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* results = opaque(job.results + v * job.vector_step + at);
      BS_UNROLL for (int p = 0; p < kPatches; ++p) store(results + p * kFloats, sums[v * kPatches + p]);
    }
  }
}

// Calls body(count, first) for nearly equal runs of up to kMost patches.
template <int kMost, typename Body>
BS_INLINE void in_runs(int patches, Body body) {
  for (int done = 0, parts = (patches + kMost - 1) / kMost; parts > 0; --parts) {
    const int count = (patches - done) / parts;
    with_constant<kMost>(count, [&](auto constant) { body(constant, done); });
    done += count;
  }
}

void multiply_patches(const PatchProduct& job) {
  with_constant<kPatchVectors>(job.vectors, [&](auto vectors) {
    constexpr int kVectors = vectors;
    in_runs<smaller(16, kMostSums / kVectors)>(
        job.patches, [&](auto count, int first) { multiply_patches<kVectors, count>(job, first); });
  });
}

template <int kVectors>
[[gnu::noinline]] void correlate_patches(const PatchProduct& original) {
  constexpr int kFeeds = kMostSums / kVectors >= 8 ? 8 : 4;
  const PatchProduct job = original;
  const int64_t length = int64_t{job.patches} * kFloats;
  for (int64_t point = 0, end = length; point < job.points; ++point, end += job.point_step) {
    for (int32_t first = 0; first < job.feeds; first += kFeeds) {
      const int count = smaller(kFeeds, job.feeds - first);
      const float *sources[kFeeds], *results[kVectors];  // a short last tile repeats a feed
      BS_UNROLL for (int f = 0; f < kFeeds; ++f) {
        sources[f] = opaque(job.sources + end + job.feed_offsets[first + smaller(f, count - 1)]);
      }
      BS_UNROLL for (int v = 0; v < kVectors; ++v) results[v] = opaque(job.results + v * job.vector_step + end);
      Floats sums[kVectors * kFeeds];
      BS_UNROLL for (auto& sum : sums) sum = Floats{};
      for (int64_t at = -length; at != 0; at += kFloats) {
        add_outer_product<kFeeds, kVectors>(
            sums, [&](int f) { return sources[f][at] - Floats{}; }, [&](int v) { return load(results[v] + at); });
      }
      BS_UNROLL for (int f = 0; f < kFeeds; ++f) {
        if (f >= count) break;
        float* weights = job.weights + point * job.weight_point_step + int64_t{first + f} * kFloats;
        BS_UNROLL for (int v = 0; v < kVectors; ++v)
            store(weights + int64_t{v} * job.feeds * kFloats, sums[v * kFeeds + f]);
      }
    }
  }
}

void correlate_patches(const PatchProduct& job) {
  with_constant<kPatchVectors>(job.vectors, [&](auto vectors) { correlate_patches<vectors>(job); });
}

template <int kPatches>
[[gnu::noinline]] void multiply_folded(const PatchProduct& original, int first_patch) {
  const PatchProduct job = original;
  for (int64_t point = 0, at = first_patch * kFloats; point < job.points; ++point, at += job.point_step) {
    const float *sources = opaque(job.sources + at), *weights = job.weights + point * job.weight_point_step;
    const int32_t* feed = job.feed_offsets;
    Floats sums[2][kPatches];
    BS_UNROLL for (int half = 0; half < 2; ++half) {
      BS_UNROLL for (auto& sum : sums[half]) sum = Floats{};
      for (const int32_t* end = job.feed_offsets + (half ? job.feeds : job.first_half); feed != end; ++feed) {
        const float* source = opaque(sources + *feed);
        const Floats weight = load(weights);
        weights += kFloats;
        BS_UNROLL for (int p = 0; p < kPatches; ++p) sums[half][p] += weight * repeated<2>(source + p * kFloats);
      }
    }
    float* results = opaque(job.results + at);
    BS_UNROLL for (int p = 0; p < kPatches; ++p) {
      store(results + p * kFloats,
            shuffle<Unzip<0>>(sums[0][p], sums[1][p]) + shuffle<Unzip<1>>(sums[0][p], sums[1][p]));
    }
  }
}

void multiply_folded(const PatchProduct& job) {
  in_runs<kMostSums / 2>(job.patches, [&](auto count, int first) { multiply_folded<count>(job, first); });
}

// Four feeds cannot keep the multipliers busy, so a tile takes two sets of them, which may be of different halves.
constexpr int kFoldedFeeds = 4;

template <int kHalfOfFirst, int kHalfOfSecond>
[[gnu::noinline]] void correlate_folded(const PatchProduct& original, int32_t first, int32_t second) {
  const PatchProduct job = original;
  const int64_t length = int64_t{job.patches} * kFloats;
  int64_t feeds[2 * kFoldedFeeds];  // a short set repeats a feed
  BS_UNROLL for (int f = 0; f < kFoldedFeeds; ++f) {
    feeds[f] = smaller(first + f, (kHalfOfFirst ? job.feeds : job.first_half) - 1);
    feeds[kFoldedFeeds + f] = smaller(second + f, (kHalfOfSecond ? job.feeds : job.first_half) - 1);
  }
  for (int64_t point = 0, end = length; point < job.points; ++point, end += job.point_step) {
    const float *sources[2 * kFoldedFeeds], *results = opaque(job.results + end);
    Floats sums[2 * kFoldedFeeds];
    BS_UNROLL for (int f = 0; f < 2 * kFoldedFeeds; ++f) {
      sources[f] = opaque(job.sources + end + job.feed_offsets[feeds[f]]), sums[f] = Floats{};
    }
    for (int64_t at = -length; at != 0; at += kFloats) {
      const Floats whole = in_register(load(results + at));
      const Floats halves[] = {shuffle<Zip<kHalfOfFirst, kFloats>>(whole, whole),
                               shuffle<Zip<kHalfOfSecond, kFloats>>(whole, whole)};
      BS_UNROLL for (int f = 0; f < 2 * kFoldedFeeds; ++f) sums[f] +=
          halves[f / kFoldedFeeds] * repeated<2>(sources[f] + at);
    }
    float* weights = job.weights + point * job.weight_point_step;
    BS_UNROLL for (int f = 0; f < 2 * kFoldedFeeds; ++f) store(weights + feeds[f] * kFloats, sums[f]);
  }
}

void correlate_folded(const PatchProduct& job) {
  const auto after = [&](int32_t feed) {
    return smaller(feed + kFoldedFeeds, feed < job.first_half ? job.first_half : job.feeds);
  };
  for (int32_t first = 0, second; first < job.feeds; first = after(second)) {
    second = after(first) < job.feeds ? after(first) : first;
    (first >= job.first_half    ? correlate_folded<1, 1>
     : second >= job.first_half ? correlate_folded<0, 1>
                                : correlate_folded<0, 0>)(job, first, second);
  }
}

template <bool kFolds>
void fold_weights(float* half, float* folded, int64_t pairs, int64_t taps) {
  for (const int64_t length = taps * kFloats; pairs > 0; --pairs, half += length) {
    for (const float* end = half + length; half != end; half += kFloats, folded += kFloats) {
      if constexpr (kFolds) {
        store(folded, shuffle<Zip<0, kFloats>>(load(half), load(half + length)));
      } else {
        store(half, shuffle<Unzip<0>>(load(folded), Floats{}));
        store(half + length, shuffle<Unzip<1>>(load(folded), Floats{}));
      }
    }
  }
}

template <typename F>
void weights_to_points(const WeightRow& original) {
  const WeightRow job = original;
  float* feed = job.taps;
  for (int64_t at = 0; at < job.length; at += kFloats, feed += job.feed_step) {
    Floats taps[F::kTaps] = {}, points[F::kPoints];
    for (int row = 0; row < job.rows; ++row) {
      BS_UNROLL for (int i = 0; i < F::kTaps; ++i) {
        const float* tap = feed + job.tap_offsets[row * F::kTaps + i];
        prefetch<false>(tap, kWeightsAhead);
        taps[i] += job.row_factors[row] * load(tap);
      }
    }
    to_points(F::kG, taps, points);
    BS_UNROLL for (int i = 0; i < F::kPoints; ++i) store(job.points + i * job.point_step + at, points[i]);
  }
}

template <typename F>
void points_to_weights(const WeightRow& original) {
  const WeightRow job = original;
  float* feed = job.taps;
  for (int64_t at = 0; at < job.length; at += kFloats, feed += job.feed_step) {
    Floats points[F::kPoints], taps[F::kTaps];
    BS_UNROLL for (int i = 0; i < F::kPoints; ++i) points[i] = load(job.points + i * job.point_step + at);
    from_points(F::kG, points, taps);
    for (int row = 0; row < job.rows; ++row) {
      const float factor = job.row_factors[row];
      BS_UNROLL for (int i = 0; i < F::kTaps; ++i) {
        float* sum = feed + job.tap_offsets[row * F::kTaps + i];
        store(sum, load(sum) + factor * taps[i]);
      }
    }
  }
}

}  // namespace

template <>
const PatchKernels& compiled<PatchKernels, kThisIsa>(int32_t) {
  static const PatchKernels kTable{{multiply_patches, correlate_patches},
                                   {multiply_folded, correlate_folded},
                                   fold_weights<true>,
                                   fold_weights<false>,
                                   for_each_size([](auto size) {
                                     using F = decltype(size);
                                     return WeightRowTransforms{weights_to_points<F>, points_to_weights<F>,
                                                                F::kG.at[0]};
                                   })};
  return kTable;
}

}  // namespace blocksparse::cpu
