// From a quad's sums to its results.
#pragma once

#include "cpu/common/kernels/activations.h"
#include "cpu/int8/isa/instructions.h"
#include "cpu/int8/kernels.h"

namespace blocksparse::cpu::int8 {
namespace {

constexpr int kPixels = kLanes<float>, kTileVectors = kTilePixels / kPixels;

BS_INLINE Floats clamp(Floats x, float least, float most) {
  const Floats low = least - Floats{}, high = most - Floats{};
  x = x > low ? x : low;
  return x < high ? x : high;
}

// The last vector of a tile may reach past the tensor.
BS_INLINE void store_pixels(uint32_t* to, Words words, int32_t count) {
  if (count >= kPixels) return store_bytes(to, words);
  for (int lane = 0; lane < count; ++lane) store_bytes<uint32_t>(to + lane, opaque(words[lane]));
}

// Rounds four channels and puts them side by side. No byte needs a mask, since all that spills over is a constant.
BS_INLINE Words to_quads(const Floats* channels, const Rescaling& rescaling) {
  Words quads = all((uint32_t(rescaling.zero_point) - kRounderBits) * 0x01010101u);
  BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
    quads += (Words)(clamp(channels[channel], rescaling.least, rescaling.most) + kRounder) << 8 * channel;
  }
  return quads;
}

// Turns the sums into the floats that they are first rounded to. In a pass of its own, since one long chain of
// dependent instructions would fill the processor's scheduler.
BS_INLINE void round_sums(const Tile& tile, const Rescaling& rescaling, int32_t quad, int32_t* sums) {
  BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
    const float scale = rescaling.scales[kQuad * quad + channel], bias = rescaling.biases[kQuad * quad + channel];
    int32_t* own = sums + channel * kTilePixels;
    for (const int32_t* end = own + tile.pixels; own < end; own += kPixels) {
      const Floats x = __builtin_convertvector(load_bytes<Ints>(own), Floats) * scale + bias;
      store_bytes(own, rounded(clamp(x, rescaling.least_sum, rescaling.most_sum)));
    }
  }
}

// Calls take(pixel, channels) with the values that go into the activation.
template <bool kRoundsSums, bool kHasResidual, typename Take>
BS_INLINE void rescale_sums(const Tile& tile, const Rescaling& rescaling, int32_t quad, int32_t* sums, Take take) {
  const int32_t pixels = tile.pixels;
  const uint32_t* residual = kHasResidual ? tile.residual + quad * tile.plane_pixels + tile.first_pixel : nullptr;
  uint32_t last[kPixels] = {};
  for (int32_t first = pixels / kPixels * kPixels, lane = 0; kHasResidual && first + lane < pixels; ++lane) {
    last[lane] = opaque(load_bytes<uint32_t>(residual + first + lane));
  }
  if (kRoundsSums) round_sums(tile, rescaling, quad, sums);
  Floats scales[kQuad], biases[kQuad], residual_steps[kQuad];
  BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
    scales[channel] = (kRoundsSums ? rescaling.sum_step : rescaling.scales[kQuad * quad + channel]) - Floats{};
    biases[channel] = (kRoundsSums ? rescaling.offset : rescaling.biases[kQuad * quad + channel]) - Floats{};
    // A byte stays in its place, but for the highest.
    residual_steps[channel] = rescaling.residual_step * (1.f / (1 << channel % 3 * 8)) - Floats{};
  }
  for (int32_t pixel = 0; pixel < pixels; pixel += kPixels) {
    const Words others = kHasResidual ? load_bytes<Words>(pixels - pixel < kPixels ? last : residual + pixel) : Words{};
    Floats channels[kQuad];
    BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
      const Ints own = load_bytes<Ints>(sums + channel * kTilePixels + pixel);
      Floats x = (kRoundsSums ? (Floats)own : __builtin_convertvector(own, Floats)) * scales[channel] + biases[channel];
      if (kHasResidual) {
        const Words byte = channel == 3 ? others >> 24 : others & 255u << 8 * channel;
        x += __builtin_convertvector((Ints)byte, Floats) * residual_steps[channel];
      }
      channels[channel] = x;
    }
    take(pixel, channels);
  }
}

void store_floats(const Tile& tile, int32_t quad, const float* values) {
  for (int32_t channel = kQuad * quad; channel < smaller<int64_t>(kQuad * (quad + 1), tile.channels); ++channel) {
    for (int64_t done = 0, count; done < tile.pixels; done += count) {
      const int64_t sample = (tile.first_pixel + done) / tile.image_pixels;
      const int64_t place = tile.first_pixel + done - sample * tile.image_pixels;
      count = smaller(tile.pixels - done, tile.image_pixels - place);
      __builtin_memcpy(tile.floats + (sample * tile.channels + channel) * tile.image_pixels + place,
                       values + channel % kQuad * kTilePixels + done, count * sizeof(float));
    }
  }
}

// Spends the sums.
template <bool kRoundsSums, bool kHasResidual>
void finish_with(const Tile& tile, int32_t quad, int32_t* sums) {
  const Rescaling rescaling = *tile.rescaling;  // a copy, which no store can change
  const int32_t pixels = tile.pixels;
  uint32_t* result = tile.result ? tile.result + quad * tile.plane_pixels + tile.first_pixel : nullptr;
  if (result && rescaling.activation == BS_LINEAR) {
    return rescale_sums<kRoundsSums, kHasResidual>(tile, rescaling, quad, sums, [&](int32_t pixel, Floats* channels) {
      store_pixels(result + pixel, to_quads(channels, rescaling), pixels - pixel);
    });
  }
  Floats values[kQuad][kTileVectors];
  rescale_sums<kRoundsSums, kHasResidual>(tile, rescaling, quad, sums, [&](int32_t pixel, Floats* channels) {
    BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) values[channel][pixel / kPixels] = channels[channel];
  });
  Epilogue epilogue{};
  epilogue.activation = decltype(epilogue.activation)(rescaling.activation), epilogue.slope = rescaling.slope;
  const int32_t vectors = (pixels + kPixels - 1) / kPixels;
  for (Floats* channel : values) Activations<float>::apply(epilogue, channel, vectors);
  for (int32_t vector = 0; vector < vectors; ++vector) {
    Floats channels[kQuad];
    BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
      channels[channel] = values[channel][vector] * rescaling.steps_in_one;
      if (!result) values[channel][vector] = clamp(channels[channel], rescaling.least, rescaling.most);
    }
    if (result) store_pixels(result + vector * kPixels, to_quads(channels, rescaling), pixels - vector * kPixels);
  }
  if (!result) store_floats(tile, quad, reinterpret_cast<const float*>(values));
}

using Finish = void (*)(const Tile&, int32_t quad, int32_t* sums);

Finish finish_for(const Tile& tile) {
  if (tile.rescaling->rounds_sums) return tile.residual ? finish_with<true, true> : finish_with<true, false>;
  return tile.residual ? finish_with<false, true> : finish_with<false, false>;
}

}  // namespace
}  // namespace blocksparse::cpu::int8
