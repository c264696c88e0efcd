// Conv(X, W, B?, Residual?) = activation(convolution(X, W) + B + Residual), forward or transposed, in float32.
// blocksparse/onnx/_operators.py writes these nodes.
#include <cmath>

#include "blocksparse_layers.h"
#include "onnxruntime/broadcast.h"
#include "onnxruntime/convolution.h"
#include "onnxruntime/geometry.h"
#include "onnxruntime/operator.h"

namespace blocksparse::ort {
namespace {

enum { kX, kW, kB, kResidual };

class Conv final : public Kernel {
 public:
  explicit Conv(const Node& node)
      : geometry_(node, node.integer("transposed", 0) ? Geometry::kTransposed : Geometry::kConvolution),
        tables_(node.tables("tables")),
        weights_(node.constant(kW, "W")),
        bias_(node.constant(kB, "B")),
        activation_(node.activation()),
        slope_(node.real("alpha", 0.01f)),
        algorithm_(node.choice("algorithm", {"auto", "direct"})) {
    require(std::isfinite(slope_), "alpha must be finite, got ", slope_);
    // With this padding any filter fits an image of one pixel.
    bs_window window = geometry_.unpadded_window();
    window.same_padding = true;
    validated_.emplace(tables_, window);
    const int64_t pixel[3] = {1, 1, 1};
    bs_plan_info plan;
    check(bs_plan_describe(validated_->handle.get(), pixel, &plan));
    in_channels_ = geometry_.is_transposed() ? plan.out_channels : plan.in_channels;
    out_channels_ = geometry_.is_transposed() ? plan.in_channels : plan.out_channels;
    check_fit("W", weights_, plan.pairs * geometry_.taps());
    if (bias_) check_fit("B", bias_, out_channels_);
  }

  void run(const Run& run) const override {
    const Tensor x = run.input(kX), residual = run.input(kResidual);
    const Placement placement = geometry_.place(x.shape);
    require(placement.channels == in_channels_, "the input must have ", in_channels_, " channels, got ",
            placement.channels);
    const Shape shape = geometry_.output_shape(placement, out_channels_);
    if (!residual || residual.shape == shape) {
      return convolve(run, placement, x, residual, activation_, run.output(shape));
    }

    const Tensor y = run.output(broadcast_shape(shape, residual.shape));
    const auto memory = run.scratch(checked_product("the result's size", {element_count(shape), sizeof(float)}));
    const Tensor sums(kFloat32, shape, memory.get());
    convolve(run, placement, x, {}, BS_LINEAR, sums);
    float* values = y.as<float>();
    for_each_broadcast(y.shape, residual.shape, [&](int64_t i, int64_t j) { values[i] = residual.as<float>()[j]; });
    for_each_broadcast(y.shape, sums.shape, [&](int64_t i, int64_t j) { values[i] += sums.as<float>()[j]; });
    check(bs_activate(values, element_count(y.shape), activation_, slope_));
  }

 private:
  static void check_fit(const char* name, const Tensor& tensor, int64_t length) {
    if (tensor.shape == Shape{length}) return;
    fail(BS_INVALID_ARGUMENT, "its tables need ", name, " of shape (", length, "), got ", to_text(tensor.shape),
         "; compile the original model again");
  }

  void convolve(const Run& run, const Placement& placement, const Tensor& x, const Tensor& residual, int32_t activation,
                const Tensor& y) const {
    bs_call call = run.call();
    call.pass = geometry_.is_transposed() ? BS_BPROP : BS_FPROP;
    call.axes = geometry_.is_channels_last() ? BS_CHANNELS_LAST : BS_CHANNELS_FIRST;
    call.source = x.for_core();
    call.operand = weights_.for_core();
    call.result = y.for_core();
    call.vectors[BS_BIAS] = bias_.for_core();
    call.residual = residual.for_core();
    call.activation = activation;
    call.slope = slope_;
    call.algorithm = algorithm_;
    call.prepared = prepared_.get();
    check(bs_run(by_padding_.get(tables_, placement.window)->handle.get(), &call));
  }

  const Geometry geometry_;
  const std::string tables_;
  const Tensor weights_, bias_;
  const int32_t activation_;
  const float slope_;
  const int32_t algorithm_;
  int64_t in_channels_, out_channels_;
  std::optional<Convolution> validated_;  // the others share its copy of the tables
  const ConvolutionsByPadding by_padding_;
  const Owned<bs_prepared> prepared_ = make_prepared();
};

const Registration kConv({"Conv",
                          /*format_version=*/1,
                          {{kFloat32}, {kFloat32}, {kFloat32, kOptional}, {kFloat32, kOptional}},
                          kFloat32,
                          make_kernel<Conv>,
                          may_overwrite<kResidual>});

}  // namespace
}  // namespace blocksparse::ort
