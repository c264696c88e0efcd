// Fills in TensorKernels.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/tensors/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int kFloatsAhead = 768;

template <bool kHasAllRows, bool kHasAllColumns>
BS_INLINE void transpose_square(const MatrixTile& tile, int64_t row, int64_t column) {
  const int rows = kHasAllRows ? kFloats : smaller<int64_t>(kFloats, tile.rows - row);
  const int columns = kHasAllColumns ? kFloats : smaller<int64_t>(kFloats, tile.columns - column);
  const float* input = tile.input + row * tile.input_step + column;
  float* output = tile.output + column * tile.output_step + row;
  if (tile.output_step < kFloats) {  // the output is one stream
    for (int i = 0; i < rows; i += 2) prefetch<true>(output, kFloatsAhead + i * kFloats);
  } else {
    BS_UNROLL for (int i = 0; i < kFloats; ++i) prefetch<true>(output, (2 * kFloats + i) * tile.output_step);
  }
  Floats square[kFloats];
  BS_UNROLL for (int i = 0; i < kFloats; ++i) {
    square[i] = i < rows ? load_first(input + i * tile.input_step, columns) : Floats{};
  }
  transpose<float>(square);
  // Where the output's rows are shorter than a vector, a whole store spills only into rows that are yet to be written.
  const bool may_spill = tile.rows == tile.output_step && row == 0 && column + 2 * kFloats <= tile.columns;
  BS_UNROLL for (int i = 0; i < kFloats; ++i) {
    if (i < columns) store_first(output + i * tile.output_step, square[i], may_spill ? kFloats : rows);
  }
}

void transpose_tile(const MatrixTile& given) {
  const MatrixTile tile = given;
  for (int64_t column = 0; column < tile.columns; column += kFloats) {
    for (int64_t row = 0; row < tile.rows; row += kFloats) {
      if (column + kFloats > tile.columns) {
        transpose_square<false, false>(tile, row, column);
      } else if (row + kFloats > tile.rows) {
        transpose_square<false, true>(tile, row, column);
      } else {
        transpose_square<true, true>(tile, row, column);
      }
    }
  }
}

void activate(const Epilogue& epilogue, float* values, int64_t count) {
  const auto finisher = Finisher<float>::along_positions(epilogue, 0);
  for (int64_t i = 0; i < count; i += kFloats) {
    const int width = smaller<int64_t>(kFloats, count - i);
    Floats vector = load_first(values + i, width);
    finisher.finish<1>(&vector, [](const float*, int) { return Floats{}; });
    store_first(values + i, vector, width);
  }
}

}  // namespace

template <>
const TensorKernels& compiled<TensorKernels, kThisIsa>(int32_t) {
  static constexpr TensorKernels kKernels{transpose_tile, activate};
  return kKernels;
}

}  // namespace blocksparse::cpu
