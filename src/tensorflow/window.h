// Where the filter's taps land on an image whose size Python never saw. The same rules as Window in lut/geometry.py.
#ifndef BLOCKSPARSE_TENSORFLOW_WINDOW_H_
#define BLOCKSPARSE_TENSORFLOW_WINDOW_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "blocksparse.h"

namespace blocksparse {

inline constexpr int kAxes = 3;
inline constexpr int64_t kUnknown = -1;  // a size during shape inference, as in TensorFlow

// One number for each image axis, filled on the left with 1.
using Sizes = std::array<int64_t, kAxes>;
inline constexpr Sizes kUnknownSizes = {kUnknown, kUnknown, kUnknown};

// "(2, ?, 5)", for messages.
std::string Format(absl::Span<const int64_t> sizes);

// Whether the known factors multiply to at most `limit`.
bool ProductAtMost(absl::Span<const int64_t> factors, int64_t limit);

struct WindowAttributes {
  std::vector<int64_t> filter_size, strides, dilations, explicit_paddings;
  std::string padding;
};

class Window {
 public:
  static absl::StatusOr<Window> Create(const WindowAttributes& attributes);

  const Sizes& filter_size() const { return filter_size_; }
  int64_t taps() const { return filter_size_[0] * filter_size_[1] * filter_size_[2]; }

  // An axis of unknown size stays unknown.
  absl::StatusOr<Sizes> OutputSize(const Sizes& input_size) const;

  // For known sizes that OutputSize has accepted.
  std::array<bs_axis, kAxes> Axes(const Sizes& input_size, const Sizes& output_size) const;

 private:
  struct Padding {
    int64_t before = 0, after = 0;
  };

  Window() = default;
  int64_t Span(int axis) const { return (filter_size_[axis] - 1) * dilations_[axis] + 1; }
  Padding PaddingOn(int axis, int64_t size) const;

  Sizes filter_size_{}, strides_{}, dilations_{};
  bool same_ = false;
  std::array<Padding, kAxes> explicit_padding_;
};

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_WINDOW_H_
