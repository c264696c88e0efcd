// Vectors of the instruction set being compiled, on the compiler's vector extensions.
//
// Everything in a folder named kernels/ has internal linkage and avoids the standard library's templates: the linker
// may merge inline functions across files, and would hand AVX-512 code to a processor without it.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/common/kernels.h"

#ifdef __SANITIZE_ADDRESS__  // instrumenting unrolled code takes minutes
#define BS_INLINE inline
#define BS_INLINE_LAMBDA
#define BS_UNROLL
#else
#define BS_INLINE [[gnu::always_inline]] inline
#define BS_INLINE_LAMBDA __attribute__((always_inline))
#define BS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace blocksparse::cpu {
namespace {

constexpr IsaId kThisIsa = IsaId::BS_ISA;

#if defined(BS_VECTOR_BYTES)  // the tests emulate other processors
constexpr int kVectorBytes = BS_VECTOR_BYTES, kRegisters = BS_REGISTERS;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 14;  // without FMA, products need registers of their own
#endif

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <typename Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
template <typename Real>
using Vector = typename VectorOf<Real, kLanes<Real>>::Type;

template <typename T>
BS_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename V>
BS_INLINE V load_bytes(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename V>
BS_INLINE void store_bytes(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Stops the compiler from repeating a load as the memory operand of each multiplication that uses it.
template <typename V>
BS_INLINE V in_register(V vector) {
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Hides how a pointer or an index was made, or the compiler would add its parts again in every address.
template <typename T>
BS_INLINE T opaque(T part) {
  asm("" : "+r"(part));
  return part;
}

// It cannot fault, so the offset may be that of padding or lie past the end.
template <bool kForWriting, typename Element>
BS_INLINE void prefetch(const Element* start, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(start) + offset * sizeof(Element);
#ifdef __AVX2__
  // A line that was fetched for reading must be asked for again if another core has a copy. Only Haswell ignores this.
  if constexpr (kForWriting) {
    asm volatile("prefetchw %a0" : : "p"(address));
    return;
  }
#endif
  __builtin_prefetch(reinterpret_cast<const void*>(address), kForWriting, 2);
}

// Lane i of the result is lane Order::pick(i, lanes) of a and b laid end to end.
template <typename Order, typename V, int... kLane>
BS_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::pick(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Order::pick(kLane, sizeof...(kLane))...});
#endif
}

template <typename Order, typename V>
BS_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Order>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Within each span of lanes, alternates the first (or second) halves of a and b.
template <int kHalf, int kSpan>
struct Zip {
  static constexpr int pick(int i, int lanes) {
    return i / kSpan * kSpan + kHalf * kSpan / 2 + i % kSpan / 2 + i % 2 * lanes;
  }
};

// The even (or odd) spans of lanes of a, then those of b.
template <int kOdd, int kSpan = 1>
struct Unzip {
  static constexpr int pick(int i, int) { return (i / kSpan * 2 + kOdd) * kSpan + i % kSpan; }
};

// kCount rows, a power of two, become their columns end to end, within each span of lanes.
template <int kCount, int kSpan, typename V>
BS_INLINE void interleave(V* rows) {
  BS_UNROLL for (int round = 1; round < kCount; round *= 2) {
    V next[kCount];
    BS_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      next[2 * i] = shuffle<Zip<0, kSpan>>(rows[i], rows[i + kCount / 2]);
      next[2 * i + 1] = shuffle<Zip<1, kSpan>>(rows[i], rows[i + kCount / 2]);
    }
    BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}

// The reverse, on elements that are spans of lanes, for rows that lie kStride apart.
template <int kCount, int kSpan, int kStride, typename V>
BS_INLINE void deinterleave(V* rows) {
  BS_UNROLL for (int round = 1; round < kCount; round *= 2) {
    V next[kCount];
    BS_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      next[i] = shuffle<Unzip<0, kSpan>>(rows[2 * i * kStride], rows[(2 * i + 1) * kStride]);
      next[i + kCount / 2] = shuffle<Unzip<1, kSpan>>(rows[2 * i * kStride], rows[(2 * i + 1) * kStride]);
    }
    BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i * kStride] = next[i];
  }
}

// Transposes within 128-bit spans and then the spans themselves, as those shuffles are single instructions everywhere.
template <typename Real>
BS_INLINE void transpose(Vector<Real>* rows) {
  constexpr int kSpan = 16 / sizeof(Real), kSpans = kLanes<Real> / kSpan;
  BS_UNROLL for (int i = 0; i < kSpans; ++i) interleave<kSpan, kSpan>(rows + i * kSpan);
  BS_UNROLL for (int i = 0; i < kSpan; ++i) deinterleave<kSpans, kSpan, kSpan>(rows + i);
}

// Leaves the sum of the lanes of vectors[i] in element i of the array, in a fixed order.
template <int kCount, int kLanesLeft, typename V>
BS_INLINE void sum_lanes(V* vectors) {
  if constexpr (kLanesLeft > 1) {
    BS_UNROLL for (int i = 0; i < kCount; i += 2) {
      const V a = vectors[i], b = vectors[i + 1 < kCount ? i + 1 : i];
      vectors[i / 2] = shuffle<Unzip<0>>(a, b) + shuffle<Unzip<1>>(a, b);
    }
    sum_lanes<(kCount + 1) / 2, kLanesLeft / 2>(vectors);
  }
}

// Calls body(std::integral_constant<int, value>) for a value from 1 to kMost.
template <int kMost, typename Body>
BS_INLINE void with_constant(int value, Body body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Calls body(std::integral_constant<int, i>) for each i below kCount.
template <int kCount, typename Body>
BS_INLINE void for_each_constant(Body body) {
  if constexpr (kCount > 1) for_each_constant<kCount - 1>(body);
  body(std::integral_constant<int, kCount - 1>{});
}

}  // namespace
}  // namespace blocksparse::cpu
