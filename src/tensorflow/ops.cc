// The ops and their shape inference. Three are the passes, and the gradients of each are made of the other two. The
// layers use two more, which add the whole epilogue and prepared weights to the first two passes.
//
// SavedModels hold these signatures. Only two changes keep them loading: a new attribute with a default, and a new
// allowed value of an old one.
//
// Each of the three tables may be a token instead (xla/lent_tables.h).
//
// Tensors have rank 3 to 5, and leave out leading image axes of size 1. The filter is flat.
//   channel_tables     the plan's part that depends on the channel map alone
//   image_tables       the plan's part for one image size, or empty to take any size and derive the part for each
//   filter_size, strides, dilations    three numbers each, filled on the left with 1
//   padding            SAME, which is TensorFlow's rule, or EXPLICIT
//   explicit_paddings  with EXPLICIT, (before, after) for each of three axes; negative padding crops
//   route_tables       the blocks that go to cuDNN on a GPU, or empty for none
//   cudnn_prefer, workspace_byte_limit    see docs/internals/cudnn.md
//   algorithm          auto, or direct for plain sums of products
//   bias               a list of no or one vector, with an element for each channel of the result
//   activation         applied last
//
// The fused ops give activation(batch_norm(scale * sum + bias) + residual), as blocksparse_call.h defines it.
//   filter             may be float where the images are half or bfloat16, and is then rounded to their type
//   residual           a list of no or one tensor, of the result's shape
//   vectors, vector_names    any of scale, bias, gamma, beta, mean and variance, each of any floating type
//   epsilon            the batch norm's, in decimal: an attribute of type float would round it to 32 bits
//   activation         linear, relu, relu6, leaky_relu, silu, hard_silu or gelu
//   prepare            keeps the weights packed and folded while their buffers live (prepared_store.h). They must not
//                      be those of reference variables
//   input_holders      the references to an input's buffer that calling the op makes. An eager call has more than one

#include <vector>

#include "errors.h"
#include "node.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace blocksparse {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

static_assert(BS_UNKNOWN == InferenceContext::kUnknownDim);

std::vector<int64_t> SizesOf(InferenceContext* context, ShapeHandle shape) {
  std::vector<int64_t> sizes;
  for (int axis = 0; axis < context->Rank(shape); ++axis) sizes.push_back(context->Value(context->Dim(shape, axis)));
  return sizes;
}

absl::Status InferShape(const OpKind& kind, InferenceContext* context) {
  Node node;
  TF_RETURN_IF_ERROR(node.Read(kind, [context](const char* name) { return context->GetAttr(name); }));
  bs_call call = node.call();
  for (int input = 0; input < context->num_inputs(); ++input) {
    ShapeHandle shape = context->input(input);
    if (bs_tensor* tensor = node.TensorOf(input, call)) {
      // The signatures tie every type to T but those of a fused op's weights.
      const tensorflow::AttrValue* type = context->GetAttr(kind.is_fused && tensor == &call.operand ? "W" : "T");
      *tensor = Describe(type ? type->type() : tensorflow::DT_INVALID, SizesOf(context, shape));
      if (!context->RankKnown(shape)) tensor->rank = BS_UNKNOWN;
    } else {
      TF_RETURN_IF_ERROR(context->MakeShapeFromShapeTensor(input, &shape));
      if (context->RankKnown(shape)) TF_RETURN_IF_ERROR(SetImageSize(SizesOf(context, shape), call));
    }
  }
  const bs_convolution_spec spec = node.spec();
  TF_RETURN_IF_ERROR(FromCore(bs_infer_result_from_spec(&spec, &call)));

  if (call.result.rank == BS_UNKNOWN) {
    context->set_output(0, context->UnknownShape());
    return absl::OkStatus();
  }
  std::vector<tensorflow::shape_inference::DimensionHandle> result;
  for (int axis = 0; axis < call.result.rank; ++axis) result.push_back(context->MakeDim(call.result.shape[axis]));
  // Sharing the handle tells the graph optimiser that two unknown batch sizes are equal.
  if (kind.pass != BS_UPDAT && call.source.rank != BS_UNKNOWN) result.front() = context->Dim(context->input(0), 0);
  context->set_output(0, context->MakeShape(result));
  return absl::OkStatus();
}

}  // namespace

// clang-format off
#define BS_REGISTER_CONVOLUTION_OP(kind)                           \
  REGISTER_OP(kind.name)                                           \
      .SetShapeFn([](InferenceContext* context) {                  \
        return InferShape(kind, context);                          \
      })                                                           \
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
      .Attr("workspace_byte_limit: int >= 0 = 536870912")          \
      .Attr("algorithm: {'auto', 'direct'} = 'auto'")

#define BS_EPILOGUE                                                \
  Input("residual: residual_count * T")                            \
      .Input("vectors: vector_types")                              \
      .Attr("W: {half, bfloat16, float, double}")                  \
      .Attr("residual_count: int >= 0")                            \
      .Attr("vector_types: list({half, bfloat16, float, double}) >= 0") \
      .Attr("vector_names: list(string) = []")                     \
      .Attr("epsilon: string = '0'")                               \
      .Attr("activation: string = 'linear'")                       \
      .Attr("negative_slope: float = 0.2")                         \
      .Attr("prepare: bool = false")                               \
      .Attr("input_holders: int >= 1 = 1")
// clang-format on

BS_REGISTER_CONVOLUTION_OP(kFprop)
    .Input("input: T")
    .Input("filter: T")
    .Input("bias: bias_count * T")
    .Output("output: T")
    .Attr("bias_count: int >= 0")
    .Attr("activation: {'linear', 'relu'} = 'linear'");

// Also a transposed convolution, hence the bias and activation. A stride maps several input sizes to one output size,
// so `image_size` gives the result's: one number for each image axis of `output_gradient`.
BS_REGISTER_CONVOLUTION_OP(kBprop)
    .Input("output_gradient: T")
    .Input("filter: T")
    .Input("image_size: int64")
    .Input("bias: bias_count * T")
    .Output("input_gradient: T")
    .Attr("bias_count: int >= 0")
    .Attr("activation: {'linear', 'relu'} = 'linear'");

BS_REGISTER_CONVOLUTION_OP(kUpdat).Input("input: T").Input("output_gradient: T").Output("filter_gradient: T");

BS_REGISTER_CONVOLUTION_OP(kFusedFprop).Input("input: T").Input("filter: W").BS_EPILOGUE.Output("output: T");

BS_REGISTER_CONVOLUTION_OP(kFusedBprop)
    .Input("output_gradient: T")
    .Input("filter: W")
    .Input("image_size: int64")
    .BS_EPILOGUE.Output("input_gradient: T");

// The references to its input's buffer, from which Python learns `input_holders`.
REGISTER_OP("BlocksparseCountHolders")
    .Input("input: float")
    .Output("count: int32")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* context) {
      context->set_output(0, context->Scalar());
      return absl::OkStatus();
    });

}  // namespace blocksparse
