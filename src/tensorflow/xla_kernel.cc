// Turns each of the three ops into a custom call when XLA compiles a graph.

#include <vector>

#include "errors.h"
#include "node.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "xla_call.h"

namespace blocksparse {
namespace {

using tensorflow::XlaOpKernelContext;

constexpr char kCpuJit[] = "XLA_CPU_JIT", kGpuJit[] = "XLA_GPU_JIT";

// The custom call's operands. Each is held to row-major order, where XLA would be free to pick a layout.
struct Operands {
  absl::StatusOr<Dimensions> Add(XlaOpKernelContext* context, int input) {
    BS_DEFINE_OR_RETURN(shape, context->InputXlaShape(input));
    if (!shape.is_static()) {
      return Invalid("under XLA, blocksparse needs sizes that do not depend on a tensor's values, got shape ",
                     shape.ToString(), ". Pad to a fixed size, or pass jit_compile=False");
    }
    values.push_back(context->Input(input));
    shapes.push_back(xla::ShapeUtil::MakeShapeWithDescendingLayout(shape.element_type(), shape.dimensions()));
    return Dimensions(shape.dimensions().begin(), shape.dimensions().end());
  }

  std::vector<xla::XlaOp> values;
  std::vector<xla::Shape> shapes;
};

absl::StatusOr<Dimensions> ReadImageSize(XlaOpKernelContext* context) {
  xla::Literal literal;
  BS_RETURN_IF_ERROR(context->ConstantInput(kImageSizeInput, &literal));
  const auto shape = literal.shape().dimensions();
  return ImageSizeFrom(Dimensions(shape.begin(), shape.end()), static_cast<const int64_t*>(literal.untyped_data()));
}

class XlaKernel : public tensorflow::XlaOpKernel {
 public:
  XlaKernel(tensorflow::OpKernelConstruction* context, bs_pass pass)
      : XlaOpKernel(context), pass_(pass), on_gpu_(context->device_type().type_string() == kGpuJit) {}

  void Compile(XlaOpKernelContext* context) final { OP_REQUIRES_OK(context, Emit(context)); }

 private:
  absl::Status Emit(XlaOpKernelContext* context) const {
    if (on_gpu_ && !*bs_cuda_architectures()) {
      return absl::FailedPreconditionError(
          "XLA is compiling for a GPU, but blocksparse was built without CUDA. Rebuild it with nvcc 12 or 13 on PATH, "
          "or pass jit_compile=False");
    }
    BS_RETURN_IF_ERROR(RegisterXlaHandlers());
    const auto find = [this](const char* name) { return tensorflow::AttrSlice(def()).Find(name); };
    BS_DEFINE_OR_RETURN(attributes, ReadAttributes(pass_, find));
    BS_DEFINE_OR_RETURN(convolution, Convolution::Create(attributes));

    Operands operands;
    BS_DEFINE_OR_RETURN(source, operands.Add(context, kSourceInput));
    BS_DEFINE_OR_RETURN(operand, operands.Add(context, kOperandInput));
    CallShapes shapes = {source, operand, std::nullopt, std::nullopt};
    if (attributes.bias_count) {
      BS_DEFINE_OR_RETURN(bias, operands.Add(context, BiasInput(pass_)));
      shapes.bias = bias;
    }
    if (pass_ == BS_BPROP) {
      BS_DEFINE_OR_RETURN(image_size, ReadImageSize(context));
      shapes.image_size = image_size;
    }
    BS_DEFINE_OR_RETURN(sizes, convolution.Measure(pass_, shapes));
    BS_DEFINE_OR_RETURN(description, XlaCall::Describe(def(), pass_, shapes));

    const xla::Shape result =
        xla::ShapeUtil::MakeShapeWithDescendingLayout(operands.shapes.front().element_type(), *sizes.result);
    context->SetOutput(
        0, xla::CustomCallWithLayout(context->builder(), kXlaTarget, operands.values, result, operands.shapes,
                                     absl::StrCat("{", kXlaAttribute, " = \"", description, "\"}"),
                                     /*has_side_effect=*/false, /*output_operand_aliasing=*/{}, /*literal=*/nullptr,
                                     xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI));
    return absl::OkStatus();
  }

  const bs_pass pass_;
  const bool on_gpu_;
};

template <bs_pass kPass>
tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* context) {
  return new XlaKernel(context, kPass);
}

// XLA's own registry turns its entries into kernels only once, which may have been before this library was loaded.
template <bs_pass kPass>
void Register(const char* op) {
  for (const char* device : {kCpuJit, kGpuJit}) {
    tensorflow::kernel_factory::OpKernelRegistrar(tensorflow::KernelDefBuilder(op).Device(device).Build(), "XlaKernel",
                                                  Create<kPass>);
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  Register<BS_FPROP>("BlocksparseFprop");
  Register<BS_BPROP>("BlocksparseBprop");
  Register<BS_UPDAT>("BlocksparseUpdat");
  // That registry does say which inputs must be constants. An entry for no device adds no second kernel.
  tensorflow::XlaOpRegistrar(tensorflow::XlaOpRegistrationBuilder::Name("BlocksparseBprop")
                                 .Device(absl::Span<const absl::string_view>())
                                 .CompileTimeConstantInput("image_size")
                                 .Build(Create<BS_BPROP>));
  return true;
}();

}  // namespace
}  // namespace blocksparse
