// ONNX's broadcasting, for the rare residual whose shape turns out to differ from that of the sums.
#pragma once

#include "onnxruntime/runtime.h"

namespace blocksparse::ort {

// The shape of the sum of two tensors.
Shape broadcast_shape(const Shape& sums, const Shape& residual);

// Calls visit(i, j) for each element i of a tensor of shape `whole`, where j is its element in one of shape `part`.
template <typename Visit>
void for_each_broadcast(const Shape& whole, const Shape& part, Visit visit) {
  const int rank = whole.size(), missing = rank - part.size();
  Shape steps(rank), index(rank);
  int64_t step = 1;
  for (int axis = rank - 1; axis >= missing; step *= part[axis-- - missing]) {
    steps[axis] = part[axis - missing] == 1 ? 0 : step;
  }
  for (int64_t i = 0, j = 0, count = element_count(whole); i < count; ++i) {
    visit(i, j);
    for (int axis = rank - 1; axis >= 0; --axis) {
      j += steps[axis];
      if (++index[axis] < whole[axis]) break;
      j -= steps[axis] * whole[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace blocksparse::ort
