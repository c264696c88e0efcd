// ToQuads and FromQuads, between ONNX's 8-bit tensors and the layout of the int8 kernels. In that layout, a MaxPool,
// and QuadLookup(X, Table) = Table[X].
#include "onnxruntime/quads.h"

#include "blocksparse_int8.h"
#include "onnxruntime/operator.h"

namespace blocksparse::ort {
namespace {

class Conversion : public Kernel {
 public:
  explicit Conversion(const Node& node)
      : channels_(node.integer("channels", 0)),
        axes_(node.integer("channels_last", 0) ? BS_CHANNELS_LAST : BS_CHANNELS_FIRST) {
    require_range("channels", channels_, 1, INT32_MAX);
  }

 protected:
  Shape::iterator channel_axis(Shape& shape, bool is_there) const {
    return axes_ == BS_CHANNELS_LAST ? shape.end() - is_there : shape.begin() + 1;
  }

  const int64_t channels_;
  const int32_t axes_;
};

class ToQuads final : public Conversion {
 public:
  using Conversion::Conversion;

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    require(x.type == kUint8 || x.type == kInt8, "the input must be uint8 or int8");
    Shape shape = x.shape;
    if (shape.size() < 3 || *channel_axis(shape, true) != channels_) {
      fail(BS_INVALID_ARGUMENT, "the input must have ", channels_, " channels, got shape ", to_text(x.shape));
    }
    shape.erase(channel_axis(shape, true));
    shape.insert(shape.begin(), (channels_ + 3) / 4);
    shape.push_back(4);
    const bs_tensor images = x.for_core(x.type == kInt8 ? BS_INT8 : BS_UINT8);
    const bs_tensor quads = run.output(shape).for_core(BS_UINT8);
    check(bs_int8_to_quads(&images, axes_, &quads, &run.threads));
  }
};

template <bs_dtype kDtype>
class FromQuads final : public Conversion {
 public:
  using Conversion::Conversion;

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    require_quads(x.shape);
    Shape shape(x.shape.begin() + 1, x.shape.end() - 1);
    shape.insert(channel_axis(shape, false), channels_);
    const bs_tensor quads = x.for_core(BS_UINT8), images = run.output(shape).for_core(kDtype);
    check(bs_int8_from_quads(&quads, &images, axes_, &run.threads));
  }
};

class QuadMaxPool final : public Kernel {
 public:
  explicit QuadMaxPool(const Node& node) : geometry_(node, Geometry::kPooling) {}

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    const Placement placement = place_on_quads(geometry_, x.shape);
    const Tensor y = run.output(shape_in_quads(x.shape, placement, x.shape[0]));
    if (element_count(y.shape) == 0) return;
    // The padding at the end is whatever the last window needs, which ceil_mode can make more.
    bs_window window = placement.window;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t reach = (placement.output_size[axis] - 1) * window.strides[axis] +
                            (window.filter_size[axis] - 1) * window.dilations[axis] + 1;
      window.padding[axis][1] = reach - window.padding[axis][0] - placement.input_size[axis];
    }
    const bs_tensor source = x.for_core(BS_UINT8);
    bs_tensor result = y.for_core(BS_UINT8);
    check(bs_int8_max_pool(&window, &source, &result, &run.threads));
  }

 private:
  const Geometry geometry_;
};

class QuadLookup final : public Kernel {
 public:
  explicit QuadLookup(const Node& node) : table_(node.constant(1, "Table")) {
    require(table_.shape == Shape{256}, "Table must have the shape (256), got ", to_text(table_.shape));
  }

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    const bs_tensor source = x.for_core(BS_UINT8), result = run.output(x.shape).for_core(BS_UINT8);
    check(bs_int8_look_up(table_.as<uint8_t>(), &source, &result, &run.threads));
  }

 private:
  const Tensor table_;
};

const Registration kQuadLookup(
    {"QuadLookup", /*format_version=*/1, {{kUint8}, {kUint8}}, kUint8, make_kernel<QuadLookup>, may_overwrite<0>});
const Registration kToQuads({"ToQuads", /*format_version=*/1, {{kAnyType}}, kUint8, make_kernel<ToQuads>});
const Registration kFromQuads(
    {"FromQuads", /*format_version=*/1, {{kUint8}}, kUint8, make_kernel<FromQuads<BS_UINT8>>});
const Registration kSignedFromQuads(
    {"SignedFromQuads", /*format_version=*/1, {{kUint8}}, kInt8, make_kernel<FromQuads<BS_INT8>>});
const Registration kQuadMaxPool({"QuadMaxPool", /*format_version=*/1, {{kUint8}}, kUint8, make_kernel<QuadMaxPool>});

}  // namespace
}  // namespace blocksparse::ort
