// The three ops and their shape inference. The gradients of each are made of the other two.
//
// SavedModels hold these signatures. Only two changes keep them loading: a new attribute with a default, and a new
// allowed value of an old one.
//
// Tensors have rank 3 to 5, and leave out leading image axes of size 1. The filter is flat.
//   channel_tables     the plan's part that depends on the channel map alone
//   image_tables       the plan's part for one image size, or empty to take any size and derive the part for each
//   filter_size, strides, dilations    three numbers each, filled on the left with 1
//   padding            SAME, which is TensorFlow's rule, or EXPLICIT
//   explicit_paddings  with EXPLICIT, (before, after) for each of three axes; negative padding crops
//   route_tables       the blocks that go to cuDNN on a GPU, or empty for none
//   cudnn_prefer, workspace_byte_limit    see docs/cudnn.md
//   bias               a list of no or one vector, with an element for each channel of the result
//   activation         applied after the bias

#include <vector>

#include "convolution.h"
#include "errors.h"
#include "node.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace blocksparse {
namespace {

using tensorflow::shape_inference::DimensionHandle;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

static_assert(kUnknown == InferenceContext::kUnknownDim);

Shape ShapeOf(InferenceContext* context, ShapeHandle handle) {
  if (!context->RankKnown(handle)) return std::nullopt;
  Dimensions shape(context->Rank(handle));
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = context->Value(context->Dim(handle, axis));
  return shape;
}

template <bs_pass kPass>
absl::Status InferShape(InferenceContext* context) {
  const auto find = [context](const char* name) { return context->GetAttr(name); };
  BS_DEFINE_OR_RETURN(attributes, ReadAttributes(kPass, find));
  BS_DEFINE_OR_RETURN(convolution, Convolution::Create(attributes));

  const ShapeHandle source = context->input(kSourceInput);
  CallShapes shapes;
  shapes.source = ShapeOf(context, source);
  shapes.operand = ShapeOf(context, context->input(kOperandInput));
  if (attributes.bias_count) shapes.bias = ShapeOf(context, context->input(BiasInput(kPass)));
  if (kPass == BS_BPROP) {
    ShapeHandle image_size;
    BS_RETURN_IF_ERROR(context->MakeShapeFromShapeTensor(kImageSizeInput, &image_size));
    shapes.image_size = ShapeOf(context, image_size);
  }
  BS_DEFINE_OR_RETURN(sizes, convolution.Measure(kPass, shapes));

  if (!sizes.result) {
    context->set_output(0, context->UnknownShape());
    return absl::OkStatus();
  }
  std::vector<DimensionHandle> result;
  for (const int64_t size : *sizes.result) result.push_back(context->MakeDim(size));
  // Sharing the handle tells the graph optimiser that two unknown batch sizes are equal.
  if (kPass != BS_UPDAT && shapes.source) result.front() = context->Dim(source, 0);
  context->set_output(0, context->MakeShape(result));
  return absl::OkStatus();
}

}  // namespace

// clang-format off
#define BS_REGISTER_CONVOLUTION_OP(name)                           \
  REGISTER_OP(name)                                                \
      .Attr("T: {half, bfloat16, float, double}")                  \
      .Attr("channel_tables: string")                              \
      .Attr("image_tables: string")                                \
      .Attr("filter_size: list(int)")                              \
      .Attr("strides: list(int)")                                  \
      .Attr("dilations: list(int)")                                \
      .Attr("padding: {'SAME', 'EXPLICIT'}")                       \
      .Attr("explicit_paddings: list(int)")                        \
      .Attr("data_format: {'channels_last', 'channels_first'}")    \
      .Attr("route_tables: string = ''")                           \
      .Attr("cudnn_prefer: {'fastest', 'autotune', "               \
            "'limited_workspace', 'no_workspace'} = 'fastest'")    \
      .Attr("workspace_byte_limit: int >= 0 = 536870912")
// clang-format on

BS_REGISTER_CONVOLUTION_OP("BlocksparseFprop")
    .Input("input: T")
    .Input("filter: T")
    .Input("bias: bias_count * T")
    .Output("output: T")
    .Attr("bias_count: int >= 0")
    .Attr("activation: {'linear', 'relu'} = 'linear'")
    .SetShapeFn(InferShape<BS_FPROP>);

// Also a transposed convolution, hence the bias and activation. A stride maps several input sizes to one output size,
// so `image_size` gives the result's: one number for each image axis of `output_gradient`.
BS_REGISTER_CONVOLUTION_OP("BlocksparseBprop")
    .Input("output_gradient: T")
    .Input("filter: T")
    .Input("image_size: int64")
    .Input("bias: bias_count * T")
    .Output("input_gradient: T")
    .Attr("bias_count: int >= 0")
    .Attr("activation: {'linear', 'relu'} = 'linear'")
    .SetShapeFn(InferShape<BS_BPROP>);

BS_REGISTER_CONVOLUTION_OP("BlocksparseUpdat")
    .Input("input: T")
    .Input("output_gradient: T")
    .Output("filter_gradient: T")
    .SetShapeFn(InferShape<BS_UPDAT>);

}  // namespace blocksparse
