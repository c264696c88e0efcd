// Fills in PoolingKernels. A few vectors of channels stay in registers while their window passes by.
#include "cpu/common/kernels/elements.h"
#include "cpu/pooling/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int kMostVectors = 4;

struct Maximum {
  static constexpr float kStart = -__builtin_inff();
  // The plain maximum keeps a NaN that it has. A new one sets every bit, which is a NaN too.
  BS_INLINE static Floats add(Floats most, Floats value) {
    return (Floats)((Words)(value > most ? value : most) | (Words)(value != value));
  }
  // A window that holds only padding gives the lowest float.
  BS_INLINE static Floats finish(Floats most, float taps) { return taps > 0 ? most : -__FLT_MAX__ - Floats{}; }
};

struct Average {
  static constexpr float kStart = 0;
  BS_INLINE static Floats add(Floats sum, Floats value) { return sum + value; }
  BS_INLINE static Floats finish(Floats sum, float taps) { return taps > 0 ? sum / taps : sum; }
};

// A long window is added up in runs of this many taps, so that the error of a global average grows slowly.
constexpr int64_t kRunTaps = 256;

template <typename Kind, int kVectors, bool kIsWhole>
BS_INLINE void pool_window(const PoolRow& row, const PoolSpan& column, int64_t channel, float* output) {
  const int width = kIsWhole ? kFloats : row.channels - channel;
  Floats totals[kVectors], run[kVectors];
  BS_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = run[v] = Kind::kStart - Floats{};
  int64_t room = kRunTaps;
  for (int64_t z = 0; z < row.depth.taps; ++z) {
    for (int64_t y = 0; y < row.height.taps; ++y) {
      int64_t at = row.depth.first + z * row.tap_steps[0] + row.height.first + y * row.tap_steps[1] + column.first;
      for (int64_t x = 0; x < column.taps; ++x, at += row.tap_steps[2]) {
        const float* pixel = row.image + at + channel;
        BS_UNROLL for (int v = 0; v < kVectors; ++v) {
          run[v] = Kind::add(run[v], kIsWhole ? load(pixel + v * kFloats) : load_first(pixel, width));
        }
        if (std::is_same_v<Kind, Maximum> || --room > 0) continue;
        room = kRunTaps;
        BS_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] += run[v], run[v] = Floats{};
      }
    }
  }
  const float counted = row.depth.counted * row.height.counted * column.counted;
  BS_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats result = Kind::finish(std::is_same_v<Kind, Maximum> ? run[v] : totals[v] + run[v], counted);
    kIsWhole ? store(output + channel + v * kFloats, result) : store_first(output + channel, result, width);
  }
}

template <typename Kind>
void pool_row(const PoolRow& given) {
  const PoolRow row = given;
  float* output = row.output;
  for (int64_t x = 0; x < row.columns.size; ++x, output += row.output_step) {
    const PoolSpan column = row.columns.rows[x];
    int64_t channel = 0;
    for (; channel + kMostVectors * kFloats <= row.channels; channel += kMostVectors * kFloats) {
      pool_window<Kind, kMostVectors, true>(row, column, channel, output);
    }
    for (; channel + kFloats <= row.channels; channel += kFloats)
      pool_window<Kind, 1, true>(row, column, channel, output);
    if (channel < row.channels) pool_window<Kind, 1, false>(row, column, channel, output);
  }
}

}  // namespace

template <>
const PoolingKernels& compiled<PoolingKernels, kThisIsa>(int32_t) {
  static constexpr PoolingKernels kKernels{pool_row<Maximum>, pool_row<Average>};
  return kKernels;
}

}  // namespace blocksparse::cpu
