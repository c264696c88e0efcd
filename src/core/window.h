// Where the filter's taps land on an image. lut/geometry.py has the same rules, since the planner must work without
// the core, and the core on image sizes that Python never sees. tests/core/test_plans.py holds the two equal.
#pragma once

#include <array>
#include <iosfwd>

#include "blocksparse_call.h"
#include "core/plan.h"

namespace blocksparse {

constexpr int kImageAxes = 3;

// A number for each image axis, filled on the left with 1. During shape inference any may be BS_UNKNOWN.
using ImageSize = std::array<int64_t, kImageAxes>;
constexpr ImageSize kUnknownImageSize = {BS_UNKNOWN, BS_UNKNOWN, BS_UNKNOWN};

// A view of sizes, which prints as "(2, ?, 5)".
struct Dimensions {
  Dimensions(const int64_t* first, int count) : sizes(first), rank(count) {}
  Dimensions(const ImageSize& size) : Dimensions(size.data(), kImageAxes) {}

  // Whether the known sizes multiply to at most `limit`.
  bool fit_in(int64_t limit) const;

  const int64_t* sizes;
  int rank;
};
std::ostream& operator<<(std::ostream& text, Dimensions dimensions);

class Window {
 public:
  explicit Window(const bs_window& window);

  Dimensions filter_size() const { return {window_.filter_size, kImageAxes}; }
  int64_t taps() const { return window_.filter_size[0] * window_.filter_size[1] * window_.filter_size[2]; }

  // Whether an axis is padded behind by a number, even if a stride stops short of it.
  bool has_padding_after(int axis) const { return !window_.same_padding && window_.padding[axis][1] > 0; }

  // An axis of unknown size stays unknown.
  ImageSize output_size(const ImageSize& input_size) const;
  // For a size that is known.
  std::array<AxisGeometry, kImageAxes> axes(const ImageSize& input_size) const;

 private:
  int64_t span(int axis) const { return (window_.filter_size[axis] - 1) * window_.dilations[axis] + 1; }
  std::array<int64_t, 2> padding(int axis, int64_t size) const;

  bs_window window_;
};

}  // namespace blocksparse
