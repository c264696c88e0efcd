// Describes a tensor and its boxes to the copy engine. Only the driver can.
#include "gpu/cuda/common/driver.cuh"
#include "gpu/cuda/tma/launch.h"

namespace blocksparse::cuda::tma {

TensorMap make_tensor_map(const void* tensor, const Boxes& boxes) {
  // The driver counts the dimensions from the innermost.
  cuuint64_t sizes[kAxes + 1] = {cuuint64_t(boxes.channels)}, strides[kAxes], bytes = 2;
  cuuint32_t spans[kAxes + 1] = {cuuint32_t(boxes.box_channels)}, steps[kAxes + 1] = {1};
  for (int dimension = 1; dimension <= kAxes; ++dimension) {
    const int axis = kAxes - dimension;
    strides[dimension - 1] = bytes *= sizes[dimension - 1];
    sizes[dimension] = boxes.sizes[axis];
    steps[dimension] = boxes.steps[axis];
    spans[dimension] = boxes.lengths[axis] * boxes.steps[axis];
  }
  const CUtensorMapSwizzle swizzle = boxes.box_channels == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : boxes.box_channels == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                : CU_TENSOR_MAP_SWIZZLE_32B;
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  CUtensorMap map;
  BS_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kAxes + 1, const_cast<void*>(tensor), sizes,
            strides, spans, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return __builtin_bit_cast(TensorMap, map);
}

}  // namespace blocksparse::cuda::tma
