// Checks of images in the layout BS_QUADS.
#pragma once

#include "core/window.h"

namespace blocksparse::cpu::int8 {

struct QuadImages {
  // Of a tensor whose shape is known.
  QuadImages(const char* name, const bs_tensor& tensor);

  // The shape of a result with so many quads, after a window.
  bs_tensor after(const Window& window, int64_t result_quads) const;

  int64_t quads, batch;
  int32_t rank;  // of the image
  ImageSize size;
};

// That it has this dtype and shape, and lies in row-major order.
void require_like(const char* name, const bs_tensor& tensor, const bs_tensor& wanted);
int64_t element_count(const bs_tensor& tensor);
void require_data(const char* name, const bs_tensor& tensor, size_t alignment);
bool overlap(const bs_tensor& a, const bs_tensor& b);

}  // namespace blocksparse::cpu::int8
