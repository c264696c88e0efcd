// Shapes of 8-bit images in quads, (quads, batch, *image size, 4), as blocksparse_int8.h defines them.
#pragma once

#include "onnxruntime/geometry.h"

namespace blocksparse::ort {

inline void require_quads(const Shape& shape) {
  if (shape.size() >= 4 && shape.back() == 4) return;
  fail(BS_INVALID_ARGUMENT, "the input must have the shape (quads, batch, *image size, 4), got ", to_text(shape));
}

inline Placement place_on_quads(const Geometry& geometry, const Shape& quads) {
  require_quads(quads);
  return geometry.place({quads.begin() + 1, quads.end()});
}

// Of the result of a window on `source`.
inline Shape shape_in_quads(Shape source, const Placement& placement, int64_t quads) {
  source[0] = quads;
  std::copy(placement.output_size + 6 - source.size(), placement.output_size + 3, source.begin() + 2);
  return source;
}

}  // namespace blocksparse::ort
