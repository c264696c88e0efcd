// The few instructions in which the int8 kernels differ from one instruction set to another.
#pragma once

#include "cpu/common/kernels/vector.h"
#include "cpu/int8/isa/intrinsics.h"

namespace blocksparse::cpu::int8 {
namespace {

using Words = Vector<uint32_t>;  // unsigned, since a partial sum may wrap around
using Ints = Vector<int32_t>;
using Halves = Vector<uint16_t>;
using Floats = Vector<float>;

BS_INLINE Words all(uint32_t word) { return word + Words{}; }

// In each word, the two products of signed 16-bit halves, added.
BS_INLINE Words multiply_halves(Words a, Words b) {
#if defined(BS_INT8_avx2)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(BS_INT8_portable) && defined(__SSE2__) && !defined(__AVX2__)
  return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) + (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// Adding this rounds to an integer, half to even, which then lies in the lowest bits.
constexpr float kRounder = 1.5f * (1 << 23);
constexpr uint32_t kRounderBits = 0x4B400000;

BS_INLINE Floats rounded(Floats x) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(SIMDE_NO_NATIVE)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return (x + kRounder) - kRounder;
#endif
}

// `dot` adds to each word the four products of its bytes of pixels and of signed weights.
#if defined(BS_INT8_avx512_vnni)

constexpr const char* kName = "avx512-vnni";
constexpr bool kHasDot = true;
constexpr int kBias = 0;
BS_INLINE Words dot(Words sums, Words pixels, Words weights) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)pixels, (__m512i)weights);
}

#elif defined(BS_INT8_avx_vnni)

constexpr const char* kName = "avx-vnni";
constexpr bool kHasDot = true;
constexpr int kBias = 0;
BS_INLINE Words dot(Words sums, Words pixels, Words weights) {
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)pixels, (__m256i)weights);
}

#elif defined(BS_INT8_arm_dot)

constexpr const char* kName = "arm-dot";
constexpr bool kHasDot = true;
constexpr int kBias = 128;  // both operands are signed
BS_INLINE Words dot(Words sums, Words pixels, Words weights) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)pixels, (int8x16_t)weights);
}

#else

#ifdef BS_INT8_avx2
constexpr const char* kName = "avx2";
#else
constexpr const char* kName = "portable";
#endif
constexpr bool kHasDot = false;
constexpr int kBias = 0;
BS_INLINE Words dot(Words sums, Words pixels, Words weights) {
  using Signed = Vector<int16_t>;
  const Words even = (Words)((Signed)((Halves)weights << 8) >> 8), odd = (Words)((Signed)weights >> 8);
  return sums + multiply_halves(pixels & 0x00FF00FF, even) + multiply_halves((Words)((Halves)pixels >> 8), odd);
}

#endif

// Adds the dot products of a group of blocks, each with the vector at `offset` in its row.
#ifdef BS_INT8_avx2

constexpr bool kMerges = true;
template <int kBlocks, bool kIsCentred>
BS_INLINE Words add_group(Words sums, const char* const* rows, int offset, const Words* weights) {
  Halves pairs{};
  BS_UNROLL for (int block = 0; block < kBlocks; ++block) {
    const Words pixels = load_bytes<Words>(rows[block] + offset);
    if constexpr (kIsCentred) {
      pairs += (Halves)_mm256_maddubs_epi16((__m256i)weights[block], (__m256i)(pixels ^ weights[kBlocks + block]));
    } else {
      pairs += (Halves)_mm256_maddubs_epi16((__m256i)pixels, (__m256i)weights[block]);
    }
    pairs = in_register(pairs);
  }
  const Words products = multiply_halves((Words)pairs, all(0x00010001));
#ifdef SIMDE_NO_NATIVE
  sums += products;
#else
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));  // or GCC adds elsewhere, and moves the sum back
#endif
  return sums;
}

#else

constexpr bool kMerges = false;
template <int kBlocks, bool>
BS_INLINE Words add_group(Words sums, const char* const* rows, int offset, const Words* weights) {
  BS_UNROLL for (int block = 0; block < kBlocks; ++block) {
    sums = dot(sums, load_bytes<Words>(rows[block] + offset), weights[block]);
  }
  return sums;
}

#endif

}  // namespace
}  // namespace blocksparse::cpu::int8
