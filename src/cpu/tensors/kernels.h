// The kernels that move or map whole tensors, as their driver sees them.
#pragma once

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

// A part of a matrix, and its place in the transposed one. The steps lead from row to row.
struct MatrixTile {
  const float* input;
  float* output;
  int64_t rows, columns, input_step, output_step;
};

struct TensorKernels {
  void (*transpose)(const MatrixTile&);
  void (*activate)(const Epilogue&, float* values, int64_t count);
};

}  // namespace blocksparse::cpu
