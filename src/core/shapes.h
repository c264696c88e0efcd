// The shapes and dtypes that a convolution's three passes take. Shape inference and every call are checked here, so
// they accept the same tensors and give the same messages.
#pragma once

#include <optional>

#include "core/window.h"

namespace blocksparse {

// The names of a call's tensors in messages.
const char* source_name(int32_t pass);
const char* operand_name(int32_t pass);
const char* vector_name(int vector);

// What the shapes of a call imply.
struct Measured {
  ImageSize input_size;  // of the forward convolution
  bs_tensor result;      // its dtype, rank and shape
};

class Shapes {
 public:
  // For any image size, or else for the plan's alone. One of the two may be null, and they must agree.
  Shapes(const Sizes& channels, const bs_window* window, const bs_plan* plan);

  const std::optional<Window>& window() const { return window_; }

  Measured measure(const bs_call& call) const;

 private:
  // A tensor's image axes. Those that it leaves out on the left have size 1.
  struct Image {
    // Without the axes that are left out.
    Dimensions listed() const;

    int rank = BS_UNKNOWN;
    ImageSize size = kUnknownImageSize;
  };
  struct Images {
    int64_t batch = BS_UNKNOWN;
    Image image;
  };

  static Images split(const char* name, const bs_tensor& tensor, int32_t axes, int64_t channels);
  static bs_tensor join(const Images& images, int32_t axes, int64_t channels);
  static void check_rank_holds(const char* name, const Image& image);
  Image output_of(const Image& input) const;
  Image input_of(const bs_call& call, const Image& gradient) const;
  void match_gradient(const Image& input, const Image& gradient) const;

  Sizes channels_;
  int64_t weights_;
  std::optional<Window> window_;
  ImageSize planned_input_ = kUnknownImageSize, planned_output_ = kUnknownImageSize;
};

}  // namespace blocksparse
