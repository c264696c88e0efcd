// What a kernel does on any device: check the tensors, find the plan, allocate the result, and reduce the call to the
// C API's plain structs.
#ifndef BLOCKSPARSE_TENSORFLOW_PASS_KERNEL_H_
#define BLOCKSPARSE_TENSORFLOW_PASS_KERNEL_H_

#include <memory>

#include "blocksparse.h"
#include "errors.h"
#include "node.h"
#include "plans.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace blocksparse {

class PassKernel : public tensorflow::OpKernel {
 public:
  PassKernel(tensorflow::OpKernelConstruction* context, bs_pass pass) : OpKernel(context), pass_(pass) {
    OP_REQUIRES_OK(context, Prepare());
  }

  void Compute(tensorflow::OpKernelContext* context) final { OP_REQUIRES_OK(context, Run(context)); }

 protected:
  // `tensors` has no scratch yet: how much a call needs depends on the device.
  virtual absl::Status Launch(tensorflow::OpKernelContext* context, const bs_plan* plan, const bs_call& call,
                              bs_tensors tensors) const = 0;

  bool has_routes() const { return plans_->has_routes(); }
  const CudnnOptions& cudnn_options() const { return cudnn_options_; }

  static absl::StatusOr<tensorflow::Tensor> AllocateScratch(tensorflow::OpKernelContext* context, size_t bytes) {
    tensorflow::TensorShape shape;
    BS_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape({static_cast<int64_t>(bytes)}, &shape));
    tensorflow::Tensor scratch;
    BS_RETURN_IF_ERROR(context->allocate_temp(tensorflow::DT_UINT8, shape, &scratch));
    return scratch;
  }

 private:
  absl::Status Prepare() {
    const auto find = [this](const char* name) { return tensorflow::AttrSlice(def()).Find(name); };
    BS_DEFINE_OR_RETURN(attributes, ReadAttributes(pass_, find));
    BS_DEFINE_OR_RETURN(dtype, CoreType(input_type(kSourceInput)));
    BS_DEFINE_OR_RETURN(plans, Plans::Create(attributes));
    call_ = {pass_, dtype, attributes.layout, attributes.activation, /*batch=*/0};
    has_bias_ = attributes.bias_count > 0;
    cudnn_options_ = attributes.cudnn;
    plans_ = std::move(plans);
    return absl::OkStatus();
  }

  absl::Status Run(tensorflow::OpKernelContext* context) const {
    const tensorflow::Tensor& source = context->input(kSourceInput);
    const tensorflow::Tensor& operand = context->input(kOperandInput);
    const tensorflow::Tensor* bias = has_bias_ ? &context->input(BiasInput(pass_)) : nullptr;

    CallShapes shapes;
    shapes.source = ShapeOf(source);
    shapes.operand = ShapeOf(operand);
    if (bias) shapes.bias = ShapeOf(*bias);
    if (pass_ == BS_BPROP) {
      BS_DEFINE_OR_RETURN(image_size, ReadImageSize(context->input(kImageSizeInput)));
      shapes.image_size = image_size;
    }
    BS_DEFINE_OR_RETURN(sizes, plans_->convolution().Measure(pass_, shapes));
    BS_DEFINE_OR_RETURN(plan, plans_->For(sizes));

    tensorflow::TensorShape result_shape;
    BS_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(*sizes.result, &result_shape));
    tensorflow::Tensor* result = nullptr;
    BS_RETURN_IF_ERROR(context->allocate_output(0, result_shape, &result));
    if (result->NumElements() == 0) return absl::OkStatus();

    bs_call call = call_;
    call.batch = sizes.batch;
    return Launch(context, plan.get(), call,
                  {source.data(), operand.data(), bias ? bias->data() : nullptr, result->data(), nullptr, 0, nullptr,
                   nullptr, 0, 0, nullptr});
  }

  static Dimensions ShapeOf(const tensorflow::Tensor& tensor) {
    Dimensions shape(tensor.dims());
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tensor.dim_size(axis);
    return shape;
  }

  static absl::StatusOr<Dimensions> ReadImageSize(const tensorflow::Tensor& tensor) {
    return ImageSizeFrom(ShapeOf(tensor), static_cast<const int64_t*>(tensor.data()));
  }

  const bs_pass pass_;
  bs_call call_{};
  bool has_bias_ = false;
  CudnnOptions cudnn_options_;
  std::unique_ptr<Plans> plans_;
};

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_PASS_KERNEL_H_
