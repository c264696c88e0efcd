// QuadConv(X, W, Scale, B, Residual?) = activation(Scale * convolution(X, W) + B + Residual), on 8-bit images in quads.
// QuadConvToFloat gives float32, channels first. blocksparse/onnx/int8/_operators.py writes these nodes.
#include <algorithm>
#include <cmath>

#include "onnxruntime/convolution.h"
#include "onnxruntime/operator.h"
#include "onnxruntime/quads.h"

namespace blocksparse::ort {
namespace {

enum { kX, kW, kScale, kB, kResidual };

bs_quantized read_steps(const Node& node, const std::string& tensor) {
  const int64_t zero_point = node.integer((tensor + "_zero_point").c_str(), 0);
  require_range("a zero point", zero_point, 0, 255);
  return {node.real((tensor + "_scale").c_str(), 0), int32_t(zero_point)};
}

template <bool kGivesFloats>
class QuadConv final : public Kernel {
 public:
  explicit QuadConv(const Node& node)
      : geometry_(node, Geometry::kConvolution),
        tables_(node.tables("tables")),
        weights_(node.constant(kW, "W")),
        scale_(node.constant(kScale, "Scale")),
        bias_(node.constant(kB, "B")),
        activation_(node.activation()),
        slope_(node.real("alpha", 0.01f)),
        steps_{read_steps(node, "x"), read_steps(node, "sums"), read_steps(node, "residual"), read_steps(node, "y")} {
    require(std::isfinite(slope_), "alpha must be finite, got ", slope_);
    require((steps_.result.scale == 0) == kGivesFloats, "y_scale must be given if, and only if, the output has 8 bits");
    // An empty batch has the core check the tables against the weights, and pack those.
    Shape empty = geometry_.least_image();
    const int64_t channels = node.integer("channels", 0);
    require_range("channels", channels, 1, INT32_MAX);
    empty.insert(empty.begin(), {(channels + 3) / 4, 0});
    empty.push_back(4);
    const Placement placement = place_on_quads(geometry_, empty);
    bs_call call{};
    call.struct_size = sizeof call;
    describe(Tensor(kUint8, empty, nullptr), call);
    const auto convolution = convolution_for(placement);
    if (steps_.residual.scale != 0) {
      call.residual = Tensor(kUint8, shape_in_quads(empty, placement, result_quads()), nullptr).for_core(BS_UINT8);
    }
    size_t scratch_bytes;
    check(bs_scratch_bytes(convolution->handle.get(), &call, &scratch_bytes));
  }

  void run(const Run& run) const override {
    const Tensor x = run.input(kX);
    const auto convolution = convolution_for(place_on_quads(geometry_, x.shape));
    bs_call call = run.call();
    describe(x, call);
    call.residual = run.input(kResidual).for_core(BS_UINT8);
    check(bs_infer_result(convolution->handle.get(), &call));
    call.result = run.output({call.result.shape, call.result.shape + call.result.rank}).for_core(call.result.dtype);
    check(bs_run(convolution->handle.get(), &call));
  }

 private:
  int64_t result_quads() const { return (element_count(scale_.shape) + 3) / 4; }

  std::shared_ptr<const Convolution> convolution_for(const Placement& placement) const {
    return by_padding_.get(tables_, placement.window);
  }

  void describe(const Tensor& x, bs_call& call) const {
    call.pass = BS_FPROP;
    call.axes = BS_QUADS;
    call.source = x.for_core(BS_UINT8);
    call.operand = weights_.for_core(BS_INT8);
    call.vectors[BS_SCALE] = scale_.for_core();
    call.vectors[BS_BIAS] = bias_.for_core();
    call.activation = activation_;
    call.slope = slope_;
    call.quantization = steps_;
    call.prepared = prepared_.get();
  }

  const Geometry geometry_;
  const std::string tables_;
  const Tensor weights_, scale_, bias_;
  const int32_t activation_;
  const float slope_;
  const bs_quantization steps_;
  const ConvolutionsByPadding by_padding_;
  const Owned<bs_prepared> prepared_ = make_prepared();
};

std::vector<Input> inputs() { return {{kUint8}, {kInt8}, {kFloat32}, {kFloat32}, {kUint8, kOptional}}; }

const Registration kQuadConv({"QuadConv", /*format_version=*/1, inputs(), kUint8, make_kernel<QuadConv<false>>,
                              may_overwrite<kResidual>});
const Registration kQuadConvToFloat({"QuadConvToFloat", /*format_version=*/1, inputs(), kFloat32,
                                     make_kernel<QuadConv<true>>});

}  // namespace
}  // namespace blocksparse::ort
