// Loads and stores of each dtype as vectors of reals. Stores round to nearest even, once.
#pragma once

#if defined(__AVX2__)
// GCC 12 reports the deliberately undefined values within its own intrinsics (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/common/kernels/vector.h"

namespace blocksparse::cpu {
namespace {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr int kFloats = kLanes<float>;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = VectorOf<uint16_t, kLanes<float>>::Type;

template <typename Element>
struct Format {
  using Real = Element;
  using Stored = Vector<Real>;
  BS_INLINE static Stored widen(Stored values) { return values; }
  BS_INLINE static Stored narrow(Stored values) { return values; }
};

template <>
struct Format<BFloat16> {
  using Real = float;
  using Stored = Halves;
  BS_INLINE static Floats widen(Halves values) {
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)values) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)values) << 16);
#else
    return (Floats)(__builtin_convertvector(values, Words) << 16);
#endif
  }
  BS_INLINE static Halves narrow(Floats values) {
    const Words bits = (Words)values;
    const Words rounded = values == values ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
    return __builtin_convertvector(rounded >> 16, Halves);
  }
};

template <>
struct Format<Float16> {
  using Real = float;
  using Stored = Halves;
#if defined(__AVX512F__)
  BS_INLINE static Floats widen(Halves values) { return _mm512_cvtph_ps((__m256i)values); }
  BS_INLINE static Halves narrow(Floats values) { return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
  BS_INLINE static Floats widen(Halves values) { return _mm256_cvtph_ps((__m128i)values); }
  BS_INLINE static Halves narrow(Floats values) { return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
  BS_INLINE static Floats widen(Halves values) { return (Floats)vcvt_f32_f16((float16x4_t)values); }
  BS_INLINE static Halves narrow(Floats values) { return (Halves)vcvt_f16_f32((float32x4_t)values); }
#else
  // Subnormal halves are the multiples of 2^-24, as are the floats from 0.5 to 1. Going through those needs no
  // subnormal floats, which TensorFlow's threads flush to zero.
  static constexpr uint32_t kOneHalf = 0x3F000000, kRebias = (127 - 15) << 23;

  BS_INLINE static Floats widen(Halves values) {
    const Words bits = __builtin_convertvector(values, Words), size = bits & 0x7FFF;
    const Words normal = (size << 13) + kRebias, subnormal = (Words)((Floats)(size + kOneHalf) - 0.5f);
    return (Floats)((size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal + kRebias) | (bits & 0x8000) << 16);
  }
  BS_INLINE static Halves narrow(Floats values) {
    const Words bits = (Words)values, size = bits & 0x7FFFFFFF;
    const Words normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
    const Words subnormal = (Words)((Floats)size + 0.5f) - kOneHalf;
    const Words beyond = values == values ? Words{} + 0x7C00 : Words{} + 0x7E00;
    const Words half = (Floats)size < 0x1p-14f ? subnormal : (Floats)size < 0x1p16f ? normal : beyond;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
  }
#endif
};

template <typename Element>
using RealOf = typename Format<Element>::Real;
template <typename Element>
using VectorFor = Vector<RealOf<Element>>;

template <typename Element>
BS_INLINE VectorFor<Element> load(const Element* from) {
  return Format<Element>::widen(load_bytes<typename Format<Element>::Stored>(from));
}

template <typename Element>
BS_INLINE void store(Element* to, VectorFor<Element> values) {
  store_bytes(to, Format<Element>::narrow(values));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
BS_INLINE __m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, and zeros after them. Memory past them is not touched.
template <typename Element>
BS_INLINE VectorFor<Element> load_first(const Element* from, int count) {
  using Stored = typename Format<Element>::Stored;
  Stored stored{};
#if defined(__AVX512F__)
  if constexpr (sizeof(Element) == 2) stored = (Stored)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  if constexpr (sizeof(Element) == 4) stored = _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(Element) == 8) stored = _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  if (count == kLanes<RealOf<Element>>) return load(from);
#if defined(__AVX2__)
  if constexpr (sizeof(Element) > 2) {
    return (Stored)_mm256_maskload_ps(reinterpret_cast<const float*>(from), first_words(count * sizeof(Element) / 4));
  }
#endif
  BS_UNROLL for (int i = 0; i < kLanes<RealOf<Element>> - 1; ++i) {
    if (i < count) stored[i] = static_cast<std::decay_t<decltype(stored[0])>>(from[i]);
  }
#endif
  return Format<Element>::widen(stored);
}

template <typename Element>
BS_INLINE void store_first(Element* to, VectorFor<Element> values, int count) {
  const auto stored = Format<Element>::narrow(values);
#if defined(__AVX512F__)
  if constexpr (sizeof(Element) == 2) _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)stored);
  if constexpr (sizeof(Element) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, stored);
  if constexpr (sizeof(Element) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, stored);
#else
  // AVX2's masked store is slower than this on AMD processors.
  if (count == kLanes<RealOf<Element>>) return store_bytes(to, stored);
  if (count == kLanes<RealOf<Element>> / 2) return void(__builtin_memcpy(to, &stored, sizeof stored / 2));
  BS_UNROLL for (int i = 0; i < kLanes<RealOf<Element>> - 1; ++i) {
    if (i < count) to[i] = static_cast<Element>(stored[i]);
  }
#endif
}

template <typename Element>
BS_INLINE RealOf<Element> load_one(const Element* from) {
  if constexpr (sizeof(Element) > 2)
    return *from;
  else
    return Format<Element>::widen(Halves{static_cast<uint16_t>(*from)})[0];
}

template <typename Element>
BS_INLINE void store_one(Element* to, RealOf<Element> value) {
  *to = static_cast<Element>(Format<Element>::narrow(VectorFor<Element>{value})[0]);
}

// The table that make(Element{}) gives for a dtype.
template <typename Make>
const auto& table_for(int32_t dtype, Make make) {
  static_assert(BS_FLOAT32 == 0 && BS_FLOAT16 == 1 && BS_BFLOAT16 == 2 && BS_FLOAT64 == 3);
  static const decltype(make(0.0f)) kTables[] = {make(0.0f), make(Float16{}), make(BFloat16{}), make(0.0)};
  return kTables[dtype];
}

}  // namespace
}  // namespace blocksparse::cpu
