// Holds the shim's fragment layouts to CuTe's. A layout that is wrong in both the shim and a kernel passes every test
// of values, and fails on a GPU.
#include "shim/fragments.h"

#include <cstdio>
#include <cute/tensor.hpp>

// These need the one above first.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace {

int failures = 0;

void expect(const char* name, const char* part, int lane, int value, int ours, int cutes) {
  if (ours == cutes) return;
  if (++failures <= 10)
    std::printf("%s %s, lane %d, value %d: %d, but CuTe has %d\n", name, part, lane, value, ours, cutes);
}

// CuTe numbers A and C down their columns, and B along its rows.
template <typename Operation>
void check_mma(const char* name, int packed) {
  using Traits = cute::MMA_Traits<Operation>;
  const typename Traits::ALayout a;
  const typename Traits::BLayout b;
  const typename Traits::CLayout c;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(a); ++value) {
      const auto [row, column] = shim::a_place(packed, lane, value);
      expect(name, "A", lane, value, column * 16 + row, a(lane, value));
    }
    for (int value = 0; value < cute::size<1>(b); ++value) {
      const auto [row, column] = shim::b_place(packed, lane, value);
      expect(name, "B", lane, value, row * 8 + column, b(lane, value));
    }
    for (int value = 0; value < cute::size<1>(c); ++value) {
      const auto [row, column] = shim::c_place(lane, value);
      expect(name, "C", lane, value, column * 16 + row, c(lane, value));
    }
  }
}

// CuTe maps a lane's bits, of the row that it addresses and of its registers, to one numbering.
template <typename Operation>
void check_load(const char* name, bool transposed) {
  const typename cute::Copy_Traits<Operation>::SrcLayout source;
  const typename cute::Copy_Traits<Operation>::DstLayout destination;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(destination) / 16; ++value) {
      const auto [row, column] = shim::loaded_place(transposed, lane, value);
      expect(name, "bit", lane, value, source(row, 16 * column), destination(lane, 16 * value));
    }
  }
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("mma f16", 2);
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("mma bf16", 2);
  check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>("mma tf32", 1);
  check_load<cute::SM75_U32x4_LDSM_N>("ldmatrix.x4", false);
  check_load<cute::SM75_U16x8_LDSM_T>("ldmatrix.x4.trans", true);
  check_load<cute::SM75_U16x4_LDSM_T>("ldmatrix.x2.trans", true);
  std::printf("%d elements of the shim's fragments differ from CuTe's\n", failures);
  return failures != 0;
}
