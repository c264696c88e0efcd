// The shapes of one convolution's three passes. Shape inference and the kernels of every device check their tensors
// here, so they accept the same calls and give the same messages.
#ifndef BLOCKSPARSE_TENSORFLOW_CONVOLUTION_H_
#define BLOCKSPARSE_TENSORFLOW_CONVOLUTION_H_

#include <optional>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "blocksparse_cuda.h"
#include "window.h"

namespace blocksparse {

struct CudnnOptions {
  bs_cudnn_preference prefer = BS_FASTEST;
  int64_t workspace_byte_limit = 0;
};

// An op's attributes, not yet validated. The tables are views of the op's NodeDef.
struct Attributes {
  std::string_view channel_tables, image_tables, route_tables;
  CudnnOptions cudnn;
  WindowAttributes window;
  bs_layout layout = BS_CHANNELS_LAST;
  bs_activation activation = BS_LINEAR;
  int64_t bias_count = 0;
};

// During shape inference a size may be kUnknown, and a shape of unknown rank is std::nullopt.
using Dimensions = absl::InlinedVector<int64_t, kAxes + 2>;
using Shape = std::optional<Dimensions>;

// Named as in bs_tensors. What a call lacks is std::nullopt.
struct CallShapes {
  Shape source, operand, bias;
  Shape image_size;  // the contents of BlocksparseBprop's input of that name
};

struct CallSizes {
  int64_t batch;
  Sizes input_size, output_size;
  Shape result;
};

class Convolution {
 public:
  static absl::StatusOr<Convolution> Create(const Attributes& attributes);

  const Window& window() const { return window_; }

  // Accepts no other image size than the plan's from now on. Fails if the plan belongs to another window.
  absl::Status RestrictTo(const bs_plan* plan);

  absl::StatusOr<CallSizes> Measure(bs_pass pass, const CallShapes& shapes) const;

 private:
  // A tensor's image axes. Those that it leaves out on the left have size 1.
  struct Image {
    int rank = kUnknown;
    Sizes size = kUnknownSizes;
  };
  struct Images {
    int64_t batch = kUnknown;
    Image image;
  };

  Convolution(const Window& window, const bs_channel_info& channels, bs_layout layout)
      : window_(window), channels_(channels), layout_(layout) {}

  absl::StatusOr<CallSizes> MeasureFprop(const CallShapes& shapes) const;
  absl::StatusOr<CallSizes> MeasureBprop(const CallShapes& shapes) const;
  absl::StatusOr<CallSizes> MeasureUpdat(const CallShapes& shapes) const;

  static Image ImageOf(absl::Span<const int64_t> sizes);
  absl::StatusOr<Images> Split(const char* name, const Shape& shape, int64_t channels) const;
  absl::StatusOr<Shape> Join(int64_t batch, const Image& image, int64_t channels) const;
  absl::StatusOr<Image> OutputOf(const Image& input) const;
  absl::StatusOr<Image> MatchGradient(const Image& input, const Image& gradient) const;
  int64_t weights() const { return channels_.pairs * window_.taps(); }

  Window window_;
  bs_channel_info channels_;
  bs_layout layout_;
  Sizes planned_size_ = kUnknownSizes;
};

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_CONVOLUTION_H_
