#include "onnxruntime/broadcast.h"

namespace blocksparse::ort {

Shape broadcast_shape(const Shape& sums, const Shape& residual) {
  Shape shape = sums.size() < residual.size() ? residual : sums;
  const Shape& other = sums.size() < residual.size() ? sums : residual;
  auto size = shape.end() - other.size();
  for (const int64_t given : other) {
    if (*size != given && *size != 1 && given != 1) {
      fail(BS_INVALID_ARGUMENT, "the residual of shape ", to_text(residual),
           " does not broadcast with the convolution's result, of shape ", to_text(sums));
    }
    if (*size == 1) *size = given;
    ++size;
  }
  return shape;
}

}  // namespace blocksparse::ort
