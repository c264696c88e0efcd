// ONNX's attributes of a sliding window, and the padding and the output that they give an image.
#pragma once

#include "onnxruntime/node.h"

namespace blocksparse::ort {

// A window on an image of known size. Axes come in threes, as in the core.
struct Placement {
  bs_window window;  // of a transposed convolution: that of the forward one, from its output to its input
  int64_t batch, channels, input_size[3], output_size[3];
};

class Geometry {
 public:
  enum Kind { kConvolution, kTransposed, kPooling };

  Geometry(const Node& node, Kind kind);

  bool is_transposed() const { return kind_ == kTransposed; }
  bool is_channels_last() const { return is_channels_last_; }
  int64_t taps() const { return element_count(kernel_shape_); }
  bs_window unpadded_window() const;
  // The sizes of a small image that the window fits, and that the strides divide, as they do most.
  Shape least_image() const;

  Placement place(const Shape& input) const;
  Shape output_shape(const Placement& placement, int64_t channels) const;

 private:
  enum AutoPad { kNotSet, kValid, kSameUpper, kSameLower };
  struct Axis {
    int64_t before, after, output_size;
  };

  int rank() const { return kernel_shape_.size(); }
  int64_t span(int axis) const { return (kernel_shape_[axis] - 1) * dilations_[axis] + 1; }
  Axis forward_axis(int axis, int64_t size) const;
  Axis transposed_axis(int axis, int64_t size) const;

  Kind kind_;
  bool is_channels_last_, rounds_up_;
  AutoPad auto_pad_;
  Shape kernel_shape_, strides_, dilations_, pads_, output_padding_, output_shape_;
};

}  // namespace blocksparse::ort
