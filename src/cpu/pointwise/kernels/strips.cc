// Fills in PointwiseKernels. Their register tile is sized for AVX2. With 32 registers, direct convolution's taller
// tiles already need half the loads.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/common/kernels/outer_product.h"
#include "cpu/pointwise/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int kPlane = kStripVectors * kFloats, kLineBytes = 64;
constexpr int kStepsAhead = 128;

template <bool kIsWhole>
BS_INLINE void pack_square(const float* const* pixels, int64_t channel, int width, float* planes) {
  Floats square[kFloats];
  BS_UNROLL for (int i = 0; i < kFloats; ++i) square[i] = load_first(pixels[i] + channel, kIsWhole ? kFloats : width);
  transpose<float>(square);
  BS_UNROLL for (int i = 0; i < kFloats; ++i) store(planes + i * kPlane, square[i]);
}

[[maybe_unused]] void pack(const Strip& strip, int32_t first_channel, int32_t count) {
  for (int vector = 0; vector < strip.vectors; ++vector) {
    const float* pixels[kFloats];
    BS_UNROLL for (int i = 0; i < kFloats; ++i) pixels[i] = strip.sources[vector * kFloats + i] + first_channel;
    float* planes = strip.source_planes + vector * kFloats;
    int64_t done = 0;
    for (; done + kFloats <= count; done += kFloats) pack_square<true>(pixels, done, kFloats, planes + done * kPlane);
    if (done < count) pack_square<false>(pixels, done, count - done, planes + done * kPlane);
  }
}

template <bool kForWriting>
BS_INLINE void fetch_some(Fetch& fetch) {
  const int64_t count = smaller(fetch.lines_left, fetch.lines_of_segment);
  if (count == 0) return;
  uintptr_t at = fetch.at;
  for (int64_t line = 0; line < count; ++line) {
    prefetch<kForWriting>(reinterpret_cast<const char*>(at), 0);
    if ((at += kLineBytes) >= fetch.row_end) at = (fetch.row_end += fetch.row_step) - fetch.row_bytes;
  }
  fetch.at = at, fetch.lines_left -= count;
}

template <int kVectors, bool kAdds>
[[gnu::noinline]] void multiply_segments(Strip& strip, Table<Segment> segments, const uint16_t* offsets,
                                         const float* weights) {
  const char* sources = reinterpret_cast<const char*>(strip.source_planes);
  for (const Segment *segment = segments.rows, *last = segment + segments.size; segment != last; ++segment) {
    fetch_some<true>(strip.results);
    fetch_some<false>(strip.residual);
    fetch_some<false>(strip.next_sources);
    if (kAdds && segment->steps == 0) continue;
    Floats sums[kVectors * kStripTileRows];
    BS_UNROLL for (auto& sum : sums) sum = Floats{};
    offsets += segment->steps;
    for (int64_t step = -segment->steps; step != 0; ++step, weights = opaque(weights + kStripTileRows)) {
      const float* source = reinterpret_cast<const float*>(sources + offsets[step]);
      prefetch<false>(weights, kStepsAhead * kStripTileRows);
      add_outer_product<kStripTileRows, kVectors>(
          sums, [=](int r) { return repeated<1>(weights + r); }, [=](int v) { return load(source + v * kFloats); });
    }
    BS_UNROLL for (int line = 0; line < 4; ++line) prefetch<false>(offsets, 2 * kStepsAhead + line * kLineBytes / 2);
    const int rows = segment->rows;
    BS_UNROLL for (int r = 0; r < kStripTileRows; ++r) {
      if (r >= rows) break;
      float* plane = strip.result_planes + int64_t{segment->results[r] - strip.first_result} * kPlane;
      BS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats sum = sums[v * kStripTileRows + r];
        store(plane + v * kFloats, kAdds ? sum + load(plane + v * kFloats) : sum);
      }
    }
  }
}

[[maybe_unused]] void multiply(Strip& strip, Table<Segment> segments, const uint16_t* offsets, const float* weights,
                               bool adds) {
  with_constant<kStripVectors>(strip.vectors, [&](auto vectors) {
    (adds ? multiply_segments<vectors, true> : multiply_segments<vectors, false>)(strip, segments, offsets, weights);
  });
}

// The planes of the channels that the square lacks are not read.
template <bool kIsWhole>
BS_INLINE void unpack_square(const Epilogue& epilogue, const float* planes, int64_t channel, int channels, int pixels,
                             float* tensor, int64_t at, int64_t step) {
  const int width = kIsWhole ? kFloats : channels, height = kIsWhole ? kFloats : pixels;
  Floats square[kFloats];
  BS_UNROLL for (int i = 0; i < kFloats; ++i) square[i] = load(planes + smaller(i, width - 1) * kPlane);
  transpose<float>(square);
  Finisher<float>::along_channels(epilogue, channel)
      .finish<kFloats>(square, [&](const float* residual, int i) BS_INLINE_LAMBDA {
        return load_first(opaque(residual + at) + smaller(i, height - 1) * step, width);
      });
  float* to = opaque(tensor + at);
  BS_UNROLL for (int i = 0; i < kFloats; ++i) {
    if (i < height) store_first(to + i * step, square[i], width);
  }
}

[[maybe_unused]] void unpack(const Strip& strip, const Epilogue& given) {
  const Epilogue epilogue = given;
  const int64_t step = strip.pixel_step, first = strip.first_result, count = strip.result_count;
  float* tensor = strip.tensor;
  for (int pixel = 0; pixel < strip.pixels; pixel += kFloats) {
    const int pixels = smaller(kFloats, strip.pixels - pixel);
    const float* planes = strip.result_planes + pixel;
    const int64_t start = strip.offset + pixel * step + first;
    int64_t done = 0;
    for (; pixels == kFloats && done + kFloats <= count; done += kFloats) {
      unpack_square<true>(epilogue, planes + done * kPlane, first + done, kFloats, kFloats, tensor, start + done, step);
    }
    for (; done < count; done += kFloats) {
      const int channels = smaller<int64_t>(kFloats, count - done);
      unpack_square<false>(epilogue, planes + done * kPlane, first + done, channels, pixels, tensor, start + done,
                           step);
    }
  }
}

}  // namespace

template <>
const PointwiseKernels& compiled<PointwiseKernels, kThisIsa>(int32_t dtype) {
  static constexpr PointwiseKernels kNone{};
  if constexpr (kRegisters == 16) {
    static constexpr PointwiseKernels kFloat32{pack, multiply, unpack};
    if (dtype == BS_FLOAT32) return kFloat32;
  }
  return kNone;
}

}  // namespace blocksparse::cpu
