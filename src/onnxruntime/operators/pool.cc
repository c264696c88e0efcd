// ONNX's MaxPool, AveragePool and GlobalAveragePool, on channels-last images in float32.
#include <algorithm>

#include "blocksparse_layers.h"
#include "onnxruntime/geometry.h"
#include "onnxruntime/operator.h"

namespace blocksparse::ort {
namespace {

void pool(const Run& run, int32_t kind, const Placement& placement, const Tensor& x, const Tensor& y) {
  bs_pooling pooling{kind,          placement.batch, placement.channels, {}, {}, placement.window,
                     x.as<float>(), y.as<float>(),   run.threads};
  std::copy_n(placement.input_size, 3, pooling.input_size);
  std::copy_n(placement.output_size, 3, pooling.output_size);
  check(bs_pool(&pooling));
}

template <bs_pooling_kind kKind>
class Pool final : public Kernel {
 public:
  explicit Pool(const Node& node)
      : geometry_(node, Geometry::kPooling),
        kind_(kKind == BS_AVERAGE && node.integer("count_include_pad", 0) ? BS_AVERAGE_WITH_PADDING : kKind) {
    require(geometry_.is_channels_last(), "channels_last must be 1; the standard operator pools channels first");
  }

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    const Placement placement = geometry_.place(x.shape);
    pool(run, kind_, placement, x, run.output(geometry_.output_shape(placement, placement.channels)));
  }

 private:
  const Geometry geometry_;
  const int32_t kind_;
};

class GlobalAveragePool final : public Kernel {
 public:
  explicit GlobalAveragePool(const Node&) {}

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    require(x.shape.size() >= 3, "the input must have 3 axes or more, got ", x.shape.size());
    const int64_t pixels = element_count({x.shape.begin() + 1, x.shape.end() - 1});
    Shape shape(x.shape.size(), 1);
    shape.front() = x.shape.front(), shape.back() = x.shape.back();
    const bs_window window{{1, 1, pixels}, {1, 1, 1}, {1, 1, 1}, {}, false};
    pool(run, BS_AVERAGE, {window, shape.front(), shape.back(), {1, 1, pixels}, {1, 1, 1}}, x, run.output(shape));
  }
};

const Registration kMaxPool({"MaxPool", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<Pool<BS_MAXIMUM>>});
const Registration kAveragePool(
    {"AveragePool", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<Pool<BS_AVERAGE>>});
const Registration kGlobalAveragePool(
    {"GlobalAveragePool", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<GlobalAveragePool>});

}  // namespace
}  // namespace blocksparse::ort
