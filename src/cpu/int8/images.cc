#include "cpu/int8/images.h"

#include "core/error.h"
#include "cpu/int8/kernels.h"

namespace blocksparse::cpu::int8 {

QuadImages::QuadImages(const char* name, const bs_tensor& tensor) : rank(tensor.rank - 3), size{1, 1, 1} {
  require(tensor.given && tensor.dtype == BS_UINT8, name, " of an int8 layer must be uint8");
  require_range("the rank of images in quads", tensor.rank, 4, 3 + kImageAxes);
  const Dimensions shape(tensor.shape, tensor.rank);
  require(*std::min_element(tensor.shape, tensor.shape + tensor.rank) >= 0 && shape.fit_in(INT64_MAX) &&
              tensor.shape[tensor.rank - 1] == kQuad,
          name, " must have the shape (quads, batch, *image size, 4), got ", shape);
  require_like(name, tensor, tensor);
  quads = tensor.shape[0], batch = tensor.shape[1];
  std::copy_n(tensor.shape + 2, rank, size.end() - rank);
}

bs_tensor QuadImages::after(const Window& window, int64_t result_quads) const {
  const ImageSize result = window.output_size(size);
  require(std::all_of(result.begin(), result.end() - rank, [](int64_t length) { return length == 1; }),
          "the window has more axes than the images' ", rank);
  bs_tensor tensor{true, BS_UINT8, rank + 3, false, {result_quads, batch}, {}, nullptr};
  *std::copy(result.end() - rank, result.end(), tensor.shape + 2) = kQuad;
  require(Dimensions(tensor.shape, tensor.rank).fit_in(INT64_MAX / 4), "the size of the result exceeds 2^63 bytes");
  return tensor;
}

void require_like(const char* name, const bs_tensor& tensor, const bs_tensor& wanted) {
  require_range("a tensor's rank", tensor.rank, 0, BS_MAX_RANK);
  require(tensor.dtype == wanted.dtype, name, " has the wrong dtype for an int8 layer");
  require(std::equal(tensor.shape, tensor.shape + tensor.rank, wanted.shape, wanted.shape + wanted.rank), name,
          " must have the shape ", Dimensions(wanted.shape, wanted.rank), ", got ",
          Dimensions(tensor.shape, tensor.rank));
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; tensor.has_strides && axis >= 0; stride *= tensor.shape[axis--]) {
    require(tensor.shape[axis] <= 1 || tensor.strides[axis] == stride, name, " must be contiguous");
  }
}

int64_t element_count(const bs_tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

void require_data(const char* name, const bs_tensor& tensor, size_t alignment) {
  require(tensor.data || element_count(tensor) == 0, name, " has a null pointer");
  require(reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0, name, " is not aligned to ", alignment, " bytes");
}

bool overlap(const bs_tensor& a, const bs_tensor& b) {
  const auto start = [](const bs_tensor& own) { return reinterpret_cast<uintptr_t>(own.data); };
  const auto end = [&](const bs_tensor& own) {
    return start(own) + element_count(own) * (own.dtype == BS_FLOAT32 ? 4 : 1);
  };
  return std::max(start(a), start(b)) < std::min(end(a), end(b));
}

}  // namespace blocksparse::cpu::int8
