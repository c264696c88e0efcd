#include "core/window.h"

namespace blocksparse {
namespace {

// A given output size can need this much: size x stride. With kMaxIndex for the rest, no sum below leaves 64 bits.
constexpr int64_t kMaxPaddingAfter = int64_t{1} << 62;

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

void check_positive(const char* name, const int64_t (&numbers)[kImageAxes]) {
  for (const int64_t number : numbers) {
    require(within(number, 1, kMaxIndex), name, " must hold ", kImageAxes, " numbers from 1 to ", kMaxIndex, ", got (",
            numbers[0], ", ", numbers[1], ", ", numbers[2], ")");
  }
}

void check_image(const char* name, const ImageSize& size) {
  const auto allowed = [](int64_t length) { return length == BS_UNKNOWN || within(length, 1, kMaxIndex); };
  require(std::all_of(size.begin(), size.end(), allowed) && Dimensions(size).fit_in(kMaxImagePositions), "the ", name,
          " image must have 1 to ", kMaxIndex, " positions an axis and at most ", kMaxImagePositions,
          " in all, got size ", Dimensions(size));
}

}  // namespace

bool Dimensions::fit_in(int64_t limit) const {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) {
    if (sizes[axis] != BS_UNKNOWN && __builtin_mul_overflow(product, sizes[axis], &product)) return false;
  }
  return product <= limit;
}

std::ostream& operator<<(std::ostream& text, Dimensions dimensions) {
  text << "(";
  for (int axis = 0; axis < dimensions.rank; ++axis) {
    const int64_t size = dimensions.sizes[axis];
    text << (axis ? ", " : "") << (size == BS_UNKNOWN ? "?" : std::to_string(size));
  }
  return text << ")";
}

Window::Window(const bs_window& window) : window_(window) {
  check_positive("filter_size", window.filter_size);
  check_positive("strides", window.strides);
  check_positive("dilations", window.dilations);
  require(filter_size().fit_in(kMaxIndex), "filter_size must have at most ", kMaxIndex, " taps, got ", filter_size());
  for (int axis = 0; axis < kImageAxes; ++axis) {
    require(span(axis) <= kMaxIndex, "dilations ", Dimensions(window.dilations, kImageAxes), " spread filter_size ",
            filter_size(), " over ", span(axis), " positions, and the limit is ", kMaxIndex);
    const auto [before, after] = window.padding[axis];
    require(within(before, -kMaxIndex, kMaxIndex) && within(after, -kMaxPaddingAfter, kMaxPaddingAfter),
            "the padding must be within ", kMaxIndex, " of zero before an axis and ", kMaxPaddingAfter,
            " after it, got (", before, ", ", after, ")");
  }
}

ImageSize Window::output_size(const ImageSize& input_size) const {
  check_image("input", input_size);
  ImageSize size = kUnknownImageSize;
  for (int axis = 0; axis < kImageAxes; ++axis) {
    if (input_size[axis] == BS_UNKNOWN) continue;
    require(std::min(window_.strides[axis], input_size[axis]) <= kMaxPhases, "a stride must be at most ", kMaxPhases,
            " on an axis longer than that, got ", window_.strides[axis], " on ", input_size[axis]);
    const auto [before, after] = padding(axis, input_size[axis]);
    const int64_t room = input_size[axis] + before + after - span(axis);
    require(room >= 0, "the filter spans ", span(axis), " positions, which must fit in the image axis of size ",
            input_size[axis], " with padding (", before, ", ", after, ")");
    size[axis] = room / window_.strides[axis] + 1;
  }
  check_image("output", size);
  return size;
}

std::array<AxisGeometry, kImageAxes> Window::axes(const ImageSize& input_size) const {
  const ImageSize output = output_size(input_size);
  std::array<AxisGeometry, kImageAxes> all;
  for (int axis = 0; axis < kImageAxes; ++axis) {
    const int64_t before = padding(axis, input_size[axis])[0];
    all[axis] = {input_size[axis],        output[axis], window_.filter_size[axis], window_.strides[axis],
                 window_.dilations[axis], before};
  }
  return all;
}

std::array<int64_t, 2> Window::padding(int axis, int64_t size) const {
  if (!window_.same_padding) return {window_.padding[axis][0], window_.padding[axis][1]};
  const int64_t total = std::max<int64_t>(span(axis) - 1 - (size - 1) % window_.strides[axis], 0);
  return {total / 2, total - total / 2};
}

}  // namespace blocksparse
