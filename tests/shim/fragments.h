// Which lane holds which element of a matrix, from the PTX ISA. tests/cuda/fragments_test.cc holds these to CuTe's.
#pragma once

namespace shim {

struct Place {
  int row, column;
};

// For mma.m16n8k*, where a register holds `packed` elements. Values count through a lane's registers, low half first.
constexpr Place a_place(int packed, int lane, int value) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * packed + value % packed};
}
constexpr Place b_place(int packed, int lane, int value) {
  return {(value / packed * 4 + lane % 4) * packed + value % packed, lane / 4};
}
constexpr Place c_place(int lane, int value) { return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2}; }

// For ldmatrix. The row is the lane that gave its address.
constexpr Place loaded_place(bool transposed, int lane, int value) {
  const int first = value / 2 * 8, group = lane / 4, within = lane % 4 * 2 + value % 2;
  return transposed ? Place{first + within, group} : Place{first + group, within};
}

}  // namespace shim
