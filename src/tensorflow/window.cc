#include "window.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "errors.h"

namespace blocksparse {
namespace {

// Within these limits no sum or product below leaves 64 bits.
constexpr int64_t kMaxIndex = INT32_MAX;
constexpr int64_t kMaxPositions = int64_t{1} << 32;
constexpr int64_t kMaxPaddingAfter = int64_t{1} << 62;  // a given output size can need this much: size x stride

bool Within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

absl::Status ReadSizes(const char* name, const std::vector<int64_t>& values, Sizes& sizes) {
  const auto allowed = [](int64_t value) { return Within(value, 1, kMaxIndex); };
  if (values.size() != kAxes || !std::all_of(values.begin(), values.end(), allowed)) {
    return Invalid(name, " must hold ", kAxes, " numbers from 1 to ", kMaxIndex, ", got (", absl::StrJoin(values, ", "),
                   ")");
  }
  std::copy(values.begin(), values.end(), sizes.begin());
  return absl::OkStatus();
}

absl::Status CheckImage(const char* name, const Sizes& sizes) {
  const auto allowed = [](int64_t size) { return size == kUnknown || Within(size, 1, kMaxIndex); };
  if (std::all_of(sizes.begin(), sizes.end(), allowed) && ProductAtMost(sizes, kMaxPositions)) return absl::OkStatus();
  return Invalid("the ", name, " image must have 1 to ", kMaxIndex, " positions an axis and at most ", kMaxPositions,
                 " in all, got size ", Format(sizes));
}

}  // namespace

std::string Format(absl::Span<const int64_t> sizes) {
  const auto append = [](std::string* text, int64_t size) { *text += size == kUnknown ? "?" : absl::StrCat(size); };
  return absl::StrCat("(", absl::StrJoin(sizes, ", ", append), ")");
}

bool ProductAtMost(absl::Span<const int64_t> factors, int64_t limit) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (factor != kUnknown && __builtin_mul_overflow(product, factor, &product)) return false;
  }
  return product <= limit;
}

absl::StatusOr<Window> Window::Create(const WindowAttributes& attributes) {
  Window window;
  BS_RETURN_IF_ERROR(ReadSizes("filter_size", attributes.filter_size, window.filter_size_));
  BS_RETURN_IF_ERROR(ReadSizes("strides", attributes.strides, window.strides_));
  BS_RETURN_IF_ERROR(ReadSizes("dilations", attributes.dilations, window.dilations_));
  if (!ProductAtMost(window.filter_size_, kMaxIndex)) {
    return Invalid("filter_size must have at most ", kMaxIndex, " taps, got ", Format(window.filter_size_));
  }

  window.same_ = attributes.padding == "SAME";
  const std::vector<int64_t>& paddings = attributes.explicit_paddings;
  const size_t expected = window.same_ ? 0 : 2 * kAxes;
  if (paddings.size() != expected) {
    return Invalid("explicit_paddings must hold ", expected, " numbers with padding ", attributes.padding, ", got ",
                   paddings.size());
  }
  for (int axis = 0; axis < kAxes; ++axis) {
    if (window.Span(axis) > kMaxIndex) {
      return Invalid("dilations ", Format(window.dilations_), " spread filter_size ", Format(window.filter_size_),
                     " over ", window.Span(axis), " positions, and the limit is ", kMaxIndex);
    }
    if (window.same_) continue;
    const auto [before, after] = window.explicit_padding_[axis] = {paddings[2 * axis], paddings[2 * axis + 1]};
    if (!Within(before, -kMaxIndex, kMaxIndex) || !Within(after, -kMaxPaddingAfter, kMaxPaddingAfter)) {
      return Invalid("explicit_paddings must be within ", kMaxIndex, " of zero before an axis and ", kMaxPaddingAfter,
                     " after it, got (", before, ", ", after, ")");
    }
  }
  return window;
}

absl::StatusOr<Sizes> Window::OutputSize(const Sizes& input_size) const {
  BS_RETURN_IF_ERROR(CheckImage("input", input_size));
  Sizes output_size = kUnknownSizes;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (input_size[axis] == kUnknown) continue;
    const auto [before, after] = PaddingOn(axis, input_size[axis]);
    const int64_t room = input_size[axis] + before + after - Span(axis);
    if (room < 0) {
      return Invalid("the filter spans ", Span(axis), " positions, which must fit in the image axis of size ",
                     input_size[axis], " with padding (", before, ", ", after, ")");
    }
    output_size[axis] = room / strides_[axis] + 1;
  }
  BS_RETURN_IF_ERROR(CheckImage("output", output_size));
  return output_size;
}

std::array<bs_axis, kAxes> Window::Axes(const Sizes& input_size, const Sizes& output_size) const {
  std::array<bs_axis, kAxes> axes;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t before = PaddingOn(axis, input_size[axis]).before;
    axes[axis] = {input_size[axis], output_size[axis], filter_size_[axis], strides_[axis], dilations_[axis], before};
  }
  return axes;
}

Window::Padding Window::PaddingOn(int axis, int64_t size) const {
  if (!same_) return explicit_padding_[axis];
  const int64_t total = std::max<int64_t>(Span(axis) - 1 - (size - 1) % strides_[axis], 0);
  return {total / 2, total - total / 2};
}

}  // namespace blocksparse
