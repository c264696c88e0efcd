#include "gpu/cudnn/graph/operation.h"

namespace blocksparse::cudnn {
namespace {

using Numbers = std::vector<int64_t>;

constexpr cudnnDataType_t kDataTypes[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_DATA_DOUBLE};

// By bs_pass.
constexpr struct {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t convolution, input, filter, output, alpha, beta;
} kOperations[] = {
#define BS_ATTRIBUTES(pass, x, w, y)                                                                  \
  CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x, \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y,   \
      CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, BS_ATTRIBUTES(FORWARD, X, W, Y)},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, BS_ATTRIBUTES(BWD_DATA, DX, W, DY)},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, BS_ATTRIBUTES(BWD_FILTER, X, DW, DY)},
#undef BS_ATTRIBUTES
};

Numbers used_axes(const Window& window, const std::array<int64_t, 3>& values) {
  return {values.begin() + window.is_flat(), values.end()};
}

// The group count is implied: the input's channels over the filter's.
Descriptor make_tensor(const GroupedConvolution& convolution, TensorId id, int64_t count, int64_t channels,
                       const std::array<int64_t, 3>& size) {
  Numbers sizes = used_axes(convolution.window, size);
  sizes.insert(sizes.begin(), {count, channels});
  const bool channels_last = convolution.call.layout == BS_CHANNELS_LAST;
  Numbers strides(sizes.size(), 1);
  int64_t stride = channels_last ? channels : 1;
  for (int axis = sizes.size() - 1; axis >= 0; --axis) {
    if (axis == 1 && channels_last) continue;
    strides[axis] = stride;
    stride *= sizes[axis];
  }
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, kDataTypes[convolution.call.dtype])
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kAlignment)
      .finalize();
}

Descriptor make_convolution(const Window& window, cudnnDataType_t sums) {
  const Numbers strides = used_axes(window, window.strides);
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, sums)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, static_cast<int64_t>(strides.size()))
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, used_axes(window, window.pad_before))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, used_axes(window, window.pad_after))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, used_axes(window, window.dilations))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, strides)
      .finalize();
}

}  // namespace

Descriptor make_operation(const GroupedConvolution& convolution) {
  const auto& names = kOperations[convolution.call.pass];
  const Window& window = convolution.window;
  const bool is_double = convolution.call.dtype == BS_FLOAT64;
  const int64_t batch = convolution.call.batch, outputs = convolution.groups * convolution.group_outputs;
  Descriptor operation(names.type);
  operation.set(names.convolution, make_convolution(window, is_double ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT))
      .set(names.input,
           make_tensor(convolution, kInputId, batch, convolution.groups * convolution.group_inputs, window.input_size))
      .set(names.filter, make_tensor(convolution, kFilterId, outputs, convolution.group_inputs, window.filter_size))
      .set(names.output, make_tensor(convolution, kOutputId, batch, outputs, window.output_size));
  if (is_double) {
    operation.set(names.alpha, CUDNN_TYPE_DOUBLE, 1.0).set(names.beta, CUDNN_TYPE_DOUBLE, 0.0);
  } else {
    operation.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0f).set(names.beta, CUDNN_TYPE_FLOAT, 0.0f);
  }
  return operation.finalize();
}

}  // namespace blocksparse::cudnn
