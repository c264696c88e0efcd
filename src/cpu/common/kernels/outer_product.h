// One step of a register tile, which is where every algorithm does its arithmetic.
//
// Operands are loaded into registers first: broadcasting from memory within each multiplication is slower.
#pragma once

#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

constexpr int kTileRows = kRegisters / 4 < 4 ? 4 : kRegisters / 4;
constexpr int kMostSums = kRegisters == 32 ? 24 : 12;

// 1, 2 or 4 neighbouring words, over and over.
template <int kCount>
BS_INLINE Floats repeated(const void* words) {
  if constexpr (kCount == 1) return load_bytes<float>(words) - Floats{};
  if constexpr (kCount == 2) return (Floats)(load_bytes<uint64_t>(words) + Vector<uint64_t>{});
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(load_bytes<__m128>(words));
#elif defined(__AVX2__)
  return _mm256_set_m128(load_bytes<__m128>(words), load_bytes<__m128>(words));
#else
  return load_bytes<Floats>(words);
#endif
}

struct MultiplyAdd {
  template <typename V>
  BS_INLINE static void add(V& sum, V a, V b) {
    sum += a * b;
  }
};

// For unrolled steps. Left to itself, GCC moves their sums from register to register, and spills some.
struct MultiplyAddInPlace {
  template <typename V>
  BS_INLINE static void add(V& sum, V a, V b) {
#ifdef __AVX2__
    if constexpr (sizeof a[0] == sizeof(float)) {
      V copy = sum;  // given an element of an array, GCC stores it after each instruction
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
      sum = copy;
      return;
    }
#endif
    sum += a * b;
  }
};

// sums[r][c] += row(r) * column(c), holding the shorter edge in registers and streaming the longer.
template <int kRows, int kColumns, typename Step = MultiplyAdd, typename V, typename Row, typename Column>
BS_INLINE void add_outer_product(V* sums, Row row, Column column) {
  if constexpr (kRows < kColumns) {
    V rows[kRows];
    BS_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = row(r);
    BS_UNROLL for (int c = 0; c < kColumns; ++c) {
      const V value = kRows > 1 ? in_register(column(c)) : column(c);
      BS_UNROLL for (int r = 0; r < kRows; ++r) Step::add(sums[c * kRows + r], rows[r], value);
    }
  } else {
    V columns[kColumns];
    BS_UNROLL for (int c = 0; c < kColumns; ++c) columns[c] = in_register(column(c));
    BS_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = kColumns > 1 ? in_register(row(r)) : row(r);
      BS_UNROLL for (int c = 0; c < kColumns; ++c) Step::add(sums[c * kRows + r], value, columns[c]);
    }
  }
}

}  // namespace
}  // namespace blocksparse::cpu
