// Turns each convolution into the custom call of src/xla/ when XLA compiles a graph.

#include <map>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "errors.h"
#include "node.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/util/determinism.h"
#include "xla/handlers.h"
#include "xla_devices.h"

// tensorflow-cpu lacks the public XLA_FFI_GetApi, and the header that has this one differs between versions.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace blocksparse {
namespace {

using tensorflow::XlaOpKernelContext;

absl::Status RegisterHandlersOnce() {
  static const std::string complaint = xla_ffi::register_handlers(
      xla::ffi::GetXlaFfiApi(),
      {tensorflow::tensor_float_32_execution_enabled, tensorflow::OpDeterminismRequired, WarnOnce});
  return complaint.empty() ? absl::OkStatus() : absl::InternalError(complaint);
}

// The custom call's attributes, in MLIR's syntax. Equal calls get equal text, so that XLA can merge them.
// `channel_tables` is the op's own attribute: a token must stay one, for the executable to follow moving blocks.
std::string CustomCallAttributes(const Node& node, const std::string& channel_tables, const bs_call& call) {
  const auto bytes = [](const bs_bytes& table) {
    std::string text = "\"";
    for (const unsigned char byte : std::string_view(static_cast<const char*>(table.data), table.size)) {
      text += {'\\', "0123456789ABCDEF"[byte >> 4], "0123456789ABCDEF"[byte & 15]};
    }
    return text + '"';
  };
  const auto numbers = [](absl::Span<const int64_t> list) {
    return absl::StrCat("array<i64", list.empty() ? "" : ": ", absl::StrJoin(list, ", "), ">");
  };
  const auto exactly = [](double number) { return absl::StrFormat("0x%016X : f64", absl::bit_cast<uint64_t>(number)); };

  const bs_convolution_spec spec = node.spec();
  const bs_window& window = *spec.window;
  std::vector<int64_t> padding;
  for (int side = 0; side < (window.same_padding ? 0 : 6); ++side)
    padding.push_back(window.padding[side / 2][side % 2]);
  int32_t vectors = 0;
  for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) vectors |= call.vectors[vector].given << vector;
  return absl::StrFormat(
      "{channel_tables = %s, image_tables = %s, route_tables = %s, filter_size = %s, strides = %s, dilations = %s, "
      "padding = %s, pass = %d : i32, axes = %d : i32, activation = %d : i32, cudnn_prefer = %d : i32, epsilon = %s, "
      "slope = %s, workspace_byte_limit = %d : i64, vectors = %d : i32, algorithm = %d : i32, prepare = %s}",
      bytes({channel_tables.data(), channel_tables.size()}), bytes(spec.image_tables), bytes(spec.route_tables),
      numbers(window.filter_size), numbers(window.strides), numbers(window.dilations), numbers(padding), call.pass,
      call.axes, call.activation, call.cuda.cudnn_prefer, exactly(call.epsilon), exactly(call.slope),
      call.cuda.workspace_byte_limit, vectors, call.algorithm, node.prepares() ? "true" : "false");
}

class XlaKernel : public tensorflow::XlaOpKernel {
 public:
  XlaKernel(tensorflow::OpKernelConstruction* context, const OpKind& kind)
      : XlaOpKernel(context), kind_(kind), on_gpu_(context->device_type().type_string() == kGpuJit) {}

  void Compile(XlaOpKernelContext* context) final { OP_REQUIRES_OK(context, Emit(context)); }

 private:
  // Each operand is held to row-major order, where XLA would be free to pick a layout.
  struct Operand {
    xla::XlaOp value;
    xla::Shape shape;
    // Where the batch size depends on a tensor's values, the shape holds its upper bound, and this its value.
    std::optional<xla::XlaOp> batch;
  };

  absl::Status Emit(XlaOpKernelContext* context) const {
    if (on_gpu_ && !*bs_cuda_architectures()) {
      return absl::FailedPreconditionError(
          "XLA is compiling for a GPU, but blocksparse was built without CUDA. Rebuild it with nvcc 12 or 13 on PATH, "
          "or pass jit_compile=False");
    }
    TF_RETURN_IF_ERROR(RegisterHandlersOnce());
    Node node;
    TF_RETURN_IF_ERROR(node.Read(kind_, [this](const char* name) { return tensorflow::AttrSlice(def()).Find(name); }));
    Convolution convolution(nullptr, bs_convolution_destroy);
    TF_RETURN_IF_ERROR(node.Create(convolution));

    bs_call call = node.call();
    std::map<const bs_tensor*, Operand> operands;
    for (int input = 0; input < context->num_inputs(); ++input) {
      bs_tensor* tensor = node.TensorOf(input, call);
      TF_RETURN_IF_ERROR(tensor ? ReadTensor(context, input, *tensor, operands[tensor]) : ReadImageSize(context, call));
    }
    TF_RETURN_IF_ERROR(FromCore(bs_infer_result(convolution.get(), &call)));

    std::vector<xla::XlaOp> values;
    std::vector<xla::Shape> shapes;
    const auto add = [&](const bs_tensor& tensor) {
      if (!tensor.given) return;
      values.push_back(operands[&tensor].value);
      shapes.push_back(operands[&tensor].shape);
    };
    add(call.source), add(call.operand), add(call.residual);
    for (const bs_tensor& vector : call.vectors) add(vector);
    const xla::Shape result = xla::ShapeUtil::MakeShapeWithDescendingLayout(
        shapes.front().element_type(), absl::MakeConstSpan(call.result.shape, call.result.rank));
    const std::string attributes = CustomCallAttributes(node, def().attr().at("channel_tables").s(), call);
    const xla::XlaOp output =
        xla::CustomCallWithLayout(context->builder(), xla_ffi::kTarget, values, result, shapes, attributes,
                                  /*has_side_effect=*/false, /*output_operand_aliasing=*/{}, /*literal=*/nullptr,
                                  xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    const std::optional<xla::XlaOp> batch = operands[&call.source].batch;
    context->SetOutput(0, batch && kind_.pass != BS_UPDAT ? xla::SetDimensionSize(output, *batch, 0) : output);
    return absl::OkStatus();
  }

  static absl::Status ReadTensor(XlaOpKernelContext* context, int input, bs_tensor& tensor, Operand& operand) {
    const absl::StatusOr<xla::Shape> shape = context->InputXlaShape(input);
    TF_RETURN_IF_ERROR(shape.status());
    const int rank = shape->dimensions().size();
    for (int axis = rank > 1 ? 1 : 0; axis < rank; ++axis) {
      if (!shape->is_dynamic_dimension(axis)) continue;
      return Invalid("under XLA, only the batch size may depend on a tensor's values, got shape ", shape->ToString(),
                     ". Pad to a fixed size, or pass jit_compile=False");
    }
    tensor = Describe(context->input_type(input), shape->dimensions());
    operand = {context->Input(input),
               xla::ShapeUtil::MakeShapeWithDescendingLayout(shape->element_type(), shape->dimensions()),
               {}};
    if (!shape->is_static()) FillBatch(operand);
    return absl::OkStatus();
  }

  // With samples of zeros, which add nothing to the filter's gradient. XLA leaves the spare ones undefined.
  static void FillBatch(Operand& operand) {
    xla::XlaBuilder* builder = operand.value.builder();
    const auto sizes = operand.shape.dimensions();
    operand.batch = xla::GetDimensionSize(operand.value, 0);
    const xla::XlaOp sample = xla::Iota(builder, xla::ShapeUtil::MakeShapeWithDescendingLayout(xla::S32, sizes), 0);
    const xla::XlaOp zero = xla::ConvertElementType(xla::ConstantR0<int32_t>(builder, 0), operand.shape.element_type());
    operand.value = xla::Select(xla::Lt(sample, *operand.batch), xla::RemoveDynamicDimension(operand.value, 0),
                                xla::Broadcast(zero, sizes));
  }

  static absl::Status ReadImageSize(XlaOpKernelContext* context, bs_call& call) {
    xla::Literal literal;
    TF_RETURN_IF_ERROR(context->ConstantInput(kImageSizeInput, &literal));
    return SetImageSize(literal.shape().dimensions(), literal.untyped_data(), call);
  }

  const OpKind& kind_;
  const bool on_gpu_;
};

template <const OpKind& kKind>
void RegisterXlaKernel() {
  const auto create =
      +[](tensorflow::OpKernelConstruction* context) -> tensorflow::OpKernel* { return new XlaKernel(context, kKind); };
  for (const char* device : {kCpuJit, kGpuJit}) {
    tensorflow::kernel_factory::OpKernelRegistrar(tensorflow::KernelDefBuilder(kKind.name).Device(device).Build(),
                                                  "blocksparse::XlaKernel", create);
  }
  if (kKind.pass != BS_BPROP) return;
  // XLA's own registry says which inputs must be constants. An entry for no device adds no second kernel.
  tensorflow::XlaOpRegistrar(tensorflow::XlaOpRegistrationBuilder::Name(kKind.name)
                                 .Device(absl::Span<const absl::string_view>())
                                 .CompileTimeConstantInput("image_size")
                                 .Build(create));
}

[[maybe_unused]] const bool kXlaKernelsAreRegistered =
    ForEachOp([](auto op) { RegisterXlaKernel<decltype(op)::kind>(); });

}  // namespace
}  // namespace blocksparse
