#include "convolution.h"

#include <algorithm>

#include "errors.h"

namespace blocksparse {
namespace {

constexpr int64_t kMaxElements = INT64_MAX / sizeof(double);

bool Compatible(int64_t a, int64_t b) { return a == kUnknown || b == kUnknown || a == b; }
bool Compatible(const Sizes& a, const Sizes& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](int64_t x, int64_t y) { return Compatible(x, y); });
}

Sizes SizesOf(const int64_t (&sizes)[kAxes]) { return {sizes[0], sizes[1], sizes[2]}; }

// Without the axes of size 1 that a tensor of `rank` image axes leaves out.
absl::Span<const int64_t> Trim(const Sizes& sizes, int rank) {
  absl::Span<const int64_t> trimmed = sizes;
  while (rank != kUnknown && static_cast<int>(trimmed.size()) > rank && trimmed.front() == 1) trimmed.remove_prefix(1);
  return trimmed;
}

absl::Status CheckVector(const char* name, const Shape& shape, int64_t length) {
  if (!shape || (shape->size() == 1 && Compatible(shape->front(), length))) return absl::OkStatus();
  return Invalid(name, " must be a vector of ", length, " elements, got shape ", Format(*shape));
}

}  // namespace

absl::StatusOr<Convolution> Convolution::Create(const Attributes& attributes) {
  BS_DEFINE_OR_RETURN(window, Window::Create(attributes.window));
  bs_channel_info channels;
  const std::string_view tables = attributes.channel_tables;
  BS_RETURN_IF_ERROR(FromCore(bs_channel_tables_describe(tables.data(), tables.size(), &channels)));
  if (!ProductAtMost({channels.pairs, window.taps()}, INT32_MAX)) {
    return Invalid("the filter must have at most ", INT32_MAX, " weights, got ", channels.pairs, " pairs of ",
                   window.taps(), " taps");
  }
  if (attributes.bias_count > 1) return Invalid("bias must list 0 or 1 tensors, got ", attributes.bias_count);
  return Convolution(window, channels, attributes.layout);
}

absl::Status Convolution::RestrictTo(const bs_plan* plan) {
  bs_plan_info info;
  BS_RETURN_IF_ERROR(FromCore(bs_plan_describe(plan, &info)));
  planned_size_ = SizesOf(info.input_size);
  BS_DEFINE_OR_RETURN(output_size, window_.OutputSize(planned_size_));
  if (SizesOf(info.filter_size) == window_.filter_size() && SizesOf(info.output_size) == output_size) {
    return absl::OkStatus();
  }
  return Invalid("image_tables must be those of filter size ", Format(window_.filter_size()), " and output size ",
                 Format(output_size), ", as the other attributes say, got ", Format(info.filter_size), " and ",
                 Format(info.output_size));
}

absl::StatusOr<CallSizes> Convolution::Measure(bs_pass pass, const CallShapes& shapes) const {
  if (pass == BS_FPROP) return MeasureFprop(shapes);
  return pass == BS_BPROP ? MeasureBprop(shapes) : MeasureUpdat(shapes);
}

absl::StatusOr<CallSizes> Convolution::MeasureFprop(const CallShapes& shapes) const {
  BS_DEFINE_OR_RETURN(input, Split("input", shapes.source, channels_.in_channels));
  BS_RETURN_IF_ERROR(CheckVector("filter", shapes.operand, weights()));
  BS_RETURN_IF_ERROR(CheckVector("bias", shapes.bias, channels_.out_channels));
  BS_DEFINE_OR_RETURN(output, OutputOf(input.image));
  BS_DEFINE_OR_RETURN(result, Join(input.batch, output, channels_.out_channels));
  return CallSizes{input.batch, input.image.size, output.size, result};
}

absl::StatusOr<CallSizes> Convolution::MeasureBprop(const CallShapes& shapes) const {
  BS_DEFINE_OR_RETURN(gradient, Split("output_gradient", shapes.source, channels_.out_channels));
  BS_RETURN_IF_ERROR(CheckVector("filter", shapes.operand, weights()));
  BS_RETURN_IF_ERROR(CheckVector("bias", shapes.bias, channels_.in_channels));
  Image input = {gradient.image.rank, kUnknownSizes};
  if (shapes.image_size) {
    if (shapes.image_size->empty() || shapes.image_size->size() > kAxes) {
      return Invalid("image_size must hold 1 to ", kAxes, " numbers, got ", Format(*shapes.image_size));
    }
    input = ImageOf(*shapes.image_size);
  }
  BS_DEFINE_OR_RETURN(output, MatchGradient(input, gradient.image));
  BS_DEFINE_OR_RETURN(result, Join(gradient.batch, input, channels_.in_channels));
  return CallSizes{gradient.batch, input.size, output.size, result};
}

absl::StatusOr<CallSizes> Convolution::MeasureUpdat(const CallShapes& shapes) const {
  BS_DEFINE_OR_RETURN(input, Split("input", shapes.source, channels_.in_channels));
  BS_DEFINE_OR_RETURN(gradient, Split("output_gradient", shapes.operand, channels_.out_channels));
  if (!Compatible(input.batch, gradient.batch)) {
    return Invalid("output_gradient must have the input's batch size, ", input.batch, ", got ", gradient.batch);
  }
  BS_DEFINE_OR_RETURN(output, MatchGradient(input.image, gradient.image));
  return CallSizes{input.batch, input.image.size, output.size, Dimensions{weights()}};
}

Convolution::Image Convolution::ImageOf(absl::Span<const int64_t> sizes) {
  Image image = {static_cast<int>(sizes.size()), {1, 1, 1}};
  std::copy(sizes.begin(), sizes.end(), image.size.end() - image.rank);
  return image;
}

absl::StatusOr<Convolution::Images> Convolution::Split(const char* name, const Shape& shape, int64_t channels) const {
  if (!shape) return Images{};
  const size_t rank = shape->size();
  if (rank < 3 || rank > kAxes + 2) {
    return Invalid(name, " must have rank 3 to ", kAxes + 2, ", got rank ", rank, " in shape ", Format(*shape));
  }
  const bool last = layout_ == BS_CHANNELS_LAST;
  const size_t channel_axis = last ? rank - 1 : 1;
  if (!Compatible((*shape)[channel_axis], channels)) {
    return Invalid(name, " must have ", channels, " channels on axis ", channel_axis, ", got ", (*shape)[channel_axis],
                   " in shape ", Format(*shape));
  }
  return Images{shape->front(), ImageOf(absl::MakeConstSpan(*shape).subspan(last ? 1 : 2, rank - 2))};
}

absl::StatusOr<Shape> Convolution::Join(int64_t batch, const Image& image, int64_t channels) const {
  if (image.rank == kUnknown) return Shape();
  Dimensions shape = {batch};
  shape.insert(shape.end(), image.size.end() - image.rank, image.size.end());
  shape.insert(layout_ == BS_CHANNELS_LAST ? shape.end() : shape.begin() + 1, channels);
  if (!ProductAtMost(shape, kMaxElements)) {
    return Invalid("the result must have at most ", kMaxElements, " elements, got shape ", Format(shape));
  }
  return Shape(std::move(shape));
}

absl::StatusOr<Convolution::Image> Convolution::OutputOf(const Image& input) const {
  if (!Compatible(input.size, planned_size_)) {
    return Invalid("the input image must have size ", Format(Trim(planned_size_, input.rank)),
                   ", which the plan was made for, got ", Format(Trim(input.size, input.rank)));
  }
  BS_DEFINE_OR_RETURN(size, window_.OutputSize(input.size));
  for (int axis = 0; input.rank != kUnknown && axis < kAxes - input.rank; ++axis) {
    if (!Compatible(size[axis], 1)) {
      return Invalid("the output image has size ", Format(size), ", so the tensors must have rank ", kAxes + 2 - axis,
                     " or more, got rank ", input.rank + 2);
    }
  }
  return Image{input.rank, size};
}

absl::StatusOr<Convolution::Image> Convolution::MatchGradient(const Image& input, const Image& gradient) const {
  if (!Compatible(input.rank, gradient.rank)) {
    return Invalid("output_gradient must have rank ", input.rank + 2, " for an input image of size ",
                   Format(Trim(input.size, input.rank)), ", got rank ", gradient.rank + 2);
  }
  BS_DEFINE_OR_RETURN(output, OutputOf(input));
  if (!Compatible(output.size, gradient.size)) {
    return Invalid("output_gradient must have image size ", Format(Trim(output.size, output.rank)),
                   " for an input image of size ", Format(Trim(input.size, input.rank)), ", got ",
                   Format(Trim(gradient.size, gradient.rank)));
  }
  return output;
}

}  // namespace blocksparse
