// One step of a register tile, which is where every algorithm does its arithmetic.
//
// Operands are loaded into registers first: broadcasting from memory within each multiplication is slower.
#pragma once

#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

constexpr int kTileRows = kRegisters / 4 < 4 ? 4 : kRegisters / 4;
constexpr int kMostSums = kRegisters == 32 ? 24 : 12;

struct MultiplyAdd {
  template <typename V>
  BS_INLINE static void add(V& sum, V a, V b) {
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
