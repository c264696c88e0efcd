// The ops of blocksparse_batch_norm.h: a batch norm over the last axis in training, with its residual and activation.
// They have no kernel for a GPU, where cuDNN's batch norm serves. XLA gets its own ops, which it can fuse.
//
// SavedModels may hold these signatures, so the rules of ops.cc apply. The gradient takes the forward op's output only
// if that had a residual, and then also gives the residual's gradient. Nothing flows back through the two moments.

#include "blocksparse_batch_norm.h"
#include "errors.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "threads.h"
#include "xla/hlo/builder/lib/constants.h"
#include "xla_devices.h"

namespace blocksparse::batch_norm {
namespace {

// Both ops begin with the first three. The last input, if there is a residual, is that or the output.
enum Input { kSums, kGamma, kBeta, kMean, kVariance, kOutputGradient };
// And they give an image and two vectors, and the gradient perhaps another image.
enum Output { kImage, kFirstVector, kSecondVector, kResidualGradient };

Input InputShapedLike(int output) { return output == kFirstVector || output == kSecondVector ? kGamma : kSums; }

constexpr char kForward[] = "BlocksparseBatchNorm", kBackward[] = "BlocksparseBatchNormGrad";

struct Signature {
  bool is_vector(int input) const { return input > kSums && input <= (is_backward ? kVariance : kBeta); }
  int last_input() const { return (is_backward ? kOutputGradient : kBeta) + residual_count; }

  template <typename Context>
  absl::Status Read(Context* context) {
    std::string name;
    TF_RETURN_IF_ERROR(context->GetAttr("residual_count", &residual_count));
    TF_RETURN_IF_ERROR(context->GetAttr("epsilon", &epsilon));
    TF_RETURN_IF_ERROR(context->GetAttr("activation", &name));
    activation = name == "relu" ? BS_RELU : name == "relu6" ? BS_RELU6 : BS_LINEAR;
    if (residual_count > 1) return Invalid("a batch norm takes at most one residual, got ", residual_count);
    return epsilon >= 0 ? absl::OkStatus() : Invalid("epsilon must not be negative, got ", epsilon);
  }

  template <typename ShapeOf>
  absl::Status Check(ShapeOf shape_of) const {
    const tensorflow::TensorShape sums = shape_of(kSums);
    if (sums.dims() < 2 || sums.dim_size(sums.dims() - 1) == 0) {
      return Invalid("the sums must have a batch and channels, got shape ", sums.DebugString());
    }
    const tensorflow::TensorShape vector({sums.dim_size(sums.dims() - 1)});
    for (int input = kGamma; input <= last_input(); ++input) {
      if (shape_of(input) == (is_vector(input) ? vector : sums)) continue;
      return Invalid(is_vector(input) ? "each vector must have an element for each channel of the sums, "
                     : is_backward    ? "the output and its gradient must have the shape of the sums, "
                                      : "residual must have the output's shape, ",
                     sums.DebugString(), ", got ", shape_of(input).DebugString());
    }
    return absl::OkStatus();
  }

  bool is_backward;
  int residual_count = 0;
  float epsilon = 0;
  bs_activation activation = BS_LINEAR;
};

absl::Status InferShapes(tensorflow::shape_inference::InferenceContext* context) {
  for (int output = 0; output < context->num_outputs(); ++output) {
    context->set_output(output, context->input(InputShapedLike(output)));
  }
  return absl::OkStatus();
}

class CpuKernel final : public tensorflow::OpKernel {
 public:
  explicit CpuKernel(tensorflow::OpKernelConstruction* context)
      : OpKernel(context), signature_{type_string() == kBackward} {
    OP_REQUIRES_OK(context, signature_.Read(context));
  }

  void Compute(tensorflow::OpKernelContext* context) override { OP_REQUIRES_OK(context, Run(context)); }

 private:
  absl::Status Run(tensorflow::OpKernelContext* context) const {
    TF_RETURN_IF_ERROR(signature_.Check([&](int input) { return context->input(input).shape(); }));
    const bool has_residual = signature_.residual_count;
    // The image that is written first takes over the memory of one that is read, if nothing else holds that.
    const int heir = signature_.is_backward && has_residual ? kResidualGradient : kImage;
    const int spent = signature_.is_backward ? kOutputGradient : has_residual ? signature_.last_input() : -1;
    float* outputs[kResidualGradient + 1] = {};
    for (int output = 0; output < context->num_outputs(); ++output) {
      const auto& shape = context->input(InputShapedLike(output)).shape();
      tensorflow::Tensor* tensor = nullptr;
      if (output != heir || spent < 0 || !context->forward_input_to_output_with_shape(spent, output, shape, &tensor)) {
        TF_RETURN_IF_ERROR(context->allocate_output(output, shape, &tensor));
      }
      outputs[output] = static_cast<float*>(tensor->data());
    }

    const auto input = [&](int index) { return static_cast<float*>(context->input(index).data()); };
    float* last = has_residual ? input(signature_.last_input()) : nullptr;
    bs_batch_norm norm{};
    norm.channels = context->input(kGamma).NumElements();
    norm.rows = context->input(kSums).NumElements() / norm.channels;
    norm.sums = input(kSums), norm.gamma = input(kGamma), norm.beta = input(kBeta);
    norm.epsilon = signature_.epsilon, norm.activation = signature_.activation, norm.threads = ThreadsOf(context);
    if (!signature_.is_backward) {
      norm.residual = last, norm.output = outputs[kImage];
      norm.mean = outputs[kFirstVector], norm.variance = outputs[kSecondVector];
      return FromCore(bs_batch_norm_forward(&norm));
    }
    norm.output = last, norm.mean = input(kMean), norm.variance = input(kVariance);
    const bs_batch_norm_gradients gradients{input(kOutputGradient), outputs[kImage], outputs[kFirstVector],
                                            outputs[kSecondVector], outputs[kResidualGradient]};
    return FromCore(bs_batch_norm_backward(&norm, &gradients));
  }

  Signature signature_;
};

class XlaKernel final : public tensorflow::XlaOpKernel {
 public:
  explicit XlaKernel(tensorflow::OpKernelConstruction* context)
      : XlaOpKernel(context), signature_{type_string() == kBackward} {
    OP_REQUIRES_OK(context, signature_.Read(context));
  }

  void Compile(tensorflow::XlaOpKernelContext* context) override {
    std::vector<tensorflow::TensorShape> shapes;
    for (int index = 0; index < context->num_inputs(); ++index) {
      const absl::StatusOr<xla::Shape> shape = context->InputXlaShape(index);
      OP_REQUIRES_OK(context, shape.status());
      shapes.emplace_back(shape->dimensions());
    }
    OP_REQUIRES_OK(context, signature_.Check([&](int index) { return shapes[index]; }));
    const auto input = [&](int index) { return context->Input(index); };
    const auto constant = [&](float value) { return xla::ConstantR0(context->builder(), value); };
    const int axis = shapes[kSums].dims() - 1;
    const bool has_floor = signature_.activation != BS_LINEAR, has_ceiling = signature_.activation == BS_RELU6;

    // XLA merges the gradient's copy of this with the forward op's, or drops it.
    xla::XlaOp results = xla::BatchNormTraining(input(kSums), input(kGamma), input(kBeta), signature_.epsilon, axis);
    xla::XlaOp image = xla::GetTupleElement(results, kImage);
    if (signature_.is_backward) {
      const xla::XlaOp value = signature_.residual_count ? input(signature_.last_input()) : image;
      xla::XlaOp gradient = input(kOutputGradient);
      if (has_floor) gradient = xla::Select(xla::Gt(value, constant(0)), gradient, xla::ZerosLike(gradient));
      if (has_ceiling) gradient = xla::Select(xla::Lt(value, constant(6)), gradient, xla::ZerosLike(gradient));
      if (signature_.residual_count) context->SetOutput(kResidualGradient, gradient);
      results = xla::BatchNormGrad(input(kSums), input(kGamma), input(kMean), input(kVariance), gradient,
                                   signature_.epsilon, axis);
      image = xla::GetTupleElement(results, kImage);
    } else {
      if (signature_.residual_count) image = xla::Add(image, input(signature_.last_input()));
      if (has_floor) image = xla::Max(image, constant(0));
      if (has_ceiling) image = xla::Min(image, constant(6));
    }
    context->SetOutput(kImage, image);
    for (const int output : {kFirstVector, kSecondVector})
      context->SetOutput(output, xla::GetTupleElement(results, output));
  }

 private:
  Signature signature_;
};

template <typename Kernel>
void Register(const char* device) {
  const auto create =
      +[](tensorflow::OpKernelConstruction* context) -> tensorflow::OpKernel* { return new Kernel(context); };
  for (const char* op : {kForward, kBackward}) {
    tensorflow::kernel_factory::OpKernelRegistrar(tensorflow::KernelDefBuilder(op).Device(device).Build(),
                                                  "blocksparse::batch_norm", create);
  }
}

[[maybe_unused]] const bool kAreRegistered =
    (Register<CpuKernel>("CPU"), Register<XlaKernel>(kCpuJit), Register<XlaKernel>(kGpuJit), true);

}  // namespace

// clang-format off
#define BS_REGISTER_BATCH_NORM_OP(name)                            \
  REGISTER_OP(name)                                                \
      .SetShapeFn(InferShapes)                                     \
      .Attr("residual_count: int >= 0")                            \
      .Attr("epsilon: float")                                      \
      .Attr("activation: {'linear', 'relu', 'relu6'} = 'linear'")  \
      .Input("sums: float")                                        \
      .Input("gamma: float")                                       \
      .Input("beta: float")
// clang-format on

BS_REGISTER_BATCH_NORM_OP(kForward)
    .Input("residual: residual_count * float")
    .Output("output: float")
    .Output("mean: float")
    .Output("variance: float");

BS_REGISTER_BATCH_NORM_OP(kBackward)
    .Input("mean: float")
    .Input("variance: float")
    .Input("output_gradient: float")
    .Input("output: residual_count * float")
    .Output("sums_gradient: float")
    .Output("gamma_gradient: float")
    .Output("beta_gradient: float")
    .Output("residual_gradient: residual_count * float");

}  // namespace blocksparse::batch_norm
