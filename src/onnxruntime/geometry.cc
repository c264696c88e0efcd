#include "onnxruntime/geometry.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/tables.h"

namespace blocksparse::ort {
namespace {

// `count` numbers from `least` on, which is also the default.
Shape read_numbers(const Node& node, const char* name, size_t count, int64_t least) {
  Shape numbers = node.integers(name);
  if (numbers.empty()) numbers.assign(count, least);
  require(numbers.size() == count, name, " must have ", count, " numbers, got ", numbers.size());
  for (const int64_t number : numbers) require_range(name, number, least, kMaxIndex);
  return numbers;
}

}  // namespace

Geometry::Geometry(const Node& node, Kind kind)
    : kind_(kind),
      is_channels_last_(node.integer("channels_last", 1)),
      rounds_up_(kind == kPooling && node.integer("ceil_mode", 0)),
      auto_pad_(AutoPad(node.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}))) {
  const size_t axes = node.integers("kernel_shape").size();
  require_range("the length of kernel_shape", axes, 1, 3);
  kernel_shape_ = read_numbers(node, "kernel_shape", axes, 1);
  strides_ = read_numbers(node, "strides", axes, 1);
  dilations_ = read_numbers(node, "dilations", axes, 1);
  pads_ = auto_pad_ == kNotSet ? read_numbers(node, "pads", 2 * axes, 0) : Shape(2 * axes);
  output_padding_ = read_numbers(node, "output_padding", axes, 0);
  if (!node.integers("output_shape").empty()) output_shape_ = read_numbers(node, "output_shape", axes, 1);
  for (int axis = 0; axis < rank(); ++axis) require_range("the dilated kernel's size", span(axis), 1, kMaxIndex);
}

bs_window Geometry::unpadded_window() const {
  bs_window window{{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {}, false};
  std::copy(kernel_shape_.begin(), kernel_shape_.end(), window.filter_size + 3 - rank());
  std::copy(strides_.begin(), strides_.end(), window.strides + 3 - rank());
  std::copy(dilations_.begin(), dilations_.end(), window.dilations + 3 - rank());
  return window;
}

Shape Geometry::least_image() const {
  Shape sizes;
  for (int axis = 0; axis < rank(); ++axis) sizes.push_back(ceil_div(span(axis), strides_[axis]) * strides_[axis]);
  return sizes;
}

// Where ONNX Runtime departs from the specification, this follows it, since compiling must change no result.
Geometry::Axis Geometry::forward_axis(int axis, int64_t size) const {
  const int64_t stride = strides_[axis];
  int64_t before = pads_[axis], after = pads_[rank() + axis];
  if (auto_pad_ == kSameUpper || auto_pad_ == kSameLower) {
    // A pool is padded as if it had no dilation. A stride well beyond the kernel's size crops the image.
    const int64_t total =
        (ceil_div(size, stride) - 1) * stride + (kind_ == kPooling ? kernel_shape_[axis] : span(axis)) - size;
    before = (total + (auto_pad_ == kSameLower) + (total < 0 && kind_ == kConvolution)) / 2;
    after = total - before;
  }
  const int64_t room = size + before + after - span(axis);
  if (kind_ == kConvolution) return {before, after, floor_div(room, stride) + 1};
  // Rounding towards zero leaves one window on an image that is a little too small. None starts behind the image.
  const int64_t last = rounds_up_ ? ceil_div(room, stride) : room / stride;
  return {before, after, last + !(rounds_up_ && last * stride >= size + before)};
}

Geometry::Axis Geometry::transposed_axis(int axis, int64_t size) const {
  const int64_t reach = (size - 1) * strides_[axis] + span(axis), whole = reach + output_padding_[axis];
  int64_t before = pads_[axis], output_size = whole - before - pads_[rank() + axis];
  if (!output_shape_.empty() || auto_pad_ == kSameUpper || auto_pad_ == kSameLower) {
    output_size = output_shape_.empty() ? std::min(size * strides_[axis], whole) : output_shape_[axis];
    before = (std::max<int64_t>(whole - output_size, 0) + (auto_pad_ != kSameUpper)) / 2;
  }
  return {before, reach - before - output_size, output_size};
}

Placement Geometry::place(const Shape& input) const {
  if (int(input.size()) != rank() + 2) {
    fail(BS_INVALID_ARGUMENT, "the input must have ", rank() + 2, " axes, got shape ", to_text(input));
  }
  Placement placement{unpadded_window(), input[0], is_channels_last_ ? input.back() : input[1], {1, 1, 1}, {1, 1, 1}};
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t size = input[axis + (is_channels_last_ ? 1 : 2)];
    require_range("each size of the input image", size, 1, kMaxIndex);
    const Axis placed = is_transposed() ? transposed_axis(axis, size) : forward_axis(axis, size);
    if (placed.output_size < (kind_ == kPooling ? 0 : 1)) {
      fail(BS_INVALID_ARGUMENT, "the input of shape ", to_text(input), " is too small for kernel_shape ",
           to_text(kernel_shape_), " and its padding");
    }
    const int at = 3 - rank() + axis;
    placement.window.padding[at][0] = placed.before;
    placement.window.padding[at][1] = placed.after;
    placement.input_size[at] = size;
    placement.output_size[at] = placed.output_size;
  }
  return placement;
}

Shape Geometry::output_shape(const Placement& placement, int64_t channels) const {
  Shape shape{placement.batch};
  shape.insert(shape.end(), placement.output_size + 3 - rank(), placement.output_size + 3);
  shape.insert(is_channels_last_ ? shape.end() : shape.begin() + 1, channels);
  return shape;
}

}  // namespace blocksparse::ort
