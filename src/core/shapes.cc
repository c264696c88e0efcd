#include "core/shapes.h"

#include <cmath>

namespace blocksparse {
namespace {

constexpr int64_t kMaxElements = INT64_MAX / sizeof(double);

bool compatible(int64_t a, int64_t b) { return a == BS_UNKNOWN || b == BS_UNKNOWN || a == b; }

bool compatible(Dimensions a, Dimensions b) {
  const auto same = [](int64_t x, int64_t y) { return compatible(x, y); };
  return a.rank == BS_UNKNOWN || b.rank == BS_UNKNOWN ||
         (a.rank == b.rank && std::equal(a.sizes, a.sizes + a.rank, b.sizes, same));
}

Dimensions shape_of(const bs_tensor& tensor) { return {tensor.shape, tensor.rank}; }

const char* dtype_name(int32_t dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64"};
  return kNames[dtype];
}

// What must hold before a tensor's fields are read.
void check_fields(const char* name, const bs_tensor& tensor) {
  require(tensor.given, "the call lacks its ", name);
  require(BS_FLOAT32 <= tensor.dtype && tensor.dtype <= BS_FLOAT64, name, " has no valid dtype, got ", tensor.dtype);
  require(BS_UNKNOWN <= tensor.rank && tensor.rank <= BS_MAX_RANK, name, " cannot have rank ", tensor.rank);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(tensor.shape[axis] >= BS_UNKNOWN, name, " cannot have a negative size, got shape ", shape_of(tensor));
  }
}

void check_dtype(const char* name, const bs_tensor& tensor, const bs_call& call) {
  require(tensor.dtype == call.source.dtype, name, " must be ", dtype_name(call.source.dtype), ", as ",
          source_name(call.pass), " is, got ", dtype_name(tensor.dtype));
}

void check_vector(const char* name, const bs_tensor& tensor, int64_t length) {
  check_fields(name, tensor);
  require(compatible(shape_of(tensor), {&length, 1}), name, " must be a vector of ", length, " elements, got shape ",
          shape_of(tensor));
}

void check_like_result(const char* name, const bs_tensor& tensor, const bs_tensor& result, const bs_call& call) {
  check_fields(name, tensor);
  check_dtype(name, tensor, call);
  require(compatible(shape_of(tensor), shape_of(result)), name, " must have shape ", shape_of(result), ", got ",
          shape_of(tensor));
}

void check_epilogue(const bs_call& call, const bs_tensor& result, int64_t channels) {
  require_range("activation", call.activation, BS_LINEAR, BS_ACTIVATION_COUNT - 1);
  const bs_tensor* vectors = call.vectors;
  const bool has_vectors = std::any_of(vectors, vectors + BS_VECTOR_COUNT, [](const bs_tensor& v) { return v.given; });
  require(call.pass != BS_UPDAT || !(has_vectors || call.residual.given || call.activation != BS_LINEAR),
          "updat takes no epilogue: no scale, bias, batch norm, residual or activation");
  for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
    if (vectors[vector].given) check_vector(vector_name(vector), vectors[vector], channels);
  }
  if (vectors[BS_GAMMA].given || vectors[BS_BETA].given || vectors[BS_MEAN].given || vectors[BS_VARIANCE].given) {
    require(vectors[BS_MEAN].given && vectors[BS_VARIANCE].given, "a batch norm needs both its mean and its variance");
    require(call.epsilon >= 0, "epsilon must be 0 or more, got ", call.epsilon);
  }
  require(call.activation != BS_LEAKY_RELU || std::isfinite(call.slope), "the slope must be finite, got ", call.slope);
  if (call.residual.given) check_like_result("residual", call.residual, result, call);
}

}  // namespace

const char* source_name(int32_t pass) { return pass == BS_BPROP ? "output_gradient" : "input"; }

const char* operand_name(int32_t pass) { return pass == BS_UPDAT ? "output_gradient" : "filter"; }

const char* vector_name(int vector) {
  constexpr const char* kNames[BS_VECTOR_COUNT] = {"scale", "bias", "gamma", "beta", "mean", "variance"};
  return kNames[vector];
}

Shapes::Shapes(const Sizes& channels, const bs_window* window, const bs_plan* plan) : channels_(channels) {
  require(window || plan, "a convolution needs a window or image tables");
  if (window) window_.emplace(*window);
  const int64_t taps = plan ? plan->image.mpq.taps() : window_->taps();
  weights_ = channels.pairs * taps;
  require(weights_ <= kMaxWeights, "the filter must have at most ", kMaxWeights, " weights, got ", channels.pairs,
          " pairs of ", taps, " taps");
  if (!plan) return;

  ImageSize filter_size;
  for (int axis = 0; axis < kImageAxes; ++axis) {
    const AxisRow& row = plan->image.mpq.axes[axis];
    filter_size[axis] = row.filter_size;
    planned_input_[axis] = row.source_size;
    planned_output_[axis] = row.result_size;
  }
  if (!window) return;
  const ImageSize output_size = window_->output_size(planned_input_);
  require(compatible(filter_size, window_->filter_size()) && output_size == planned_output_,
          "image_tables must be those of filter size ", window_->filter_size(), " and output size ",
          Dimensions(output_size), ", as the window says, got ", Dimensions(filter_size), " and ",
          Dimensions(planned_output_));
}

Measured Shapes::measure(const bs_call& call) const {
  require_range("pass", call.pass, BS_FPROP, BS_UPDAT);
  require_range("axes", call.axes, BS_CHANNELS_FIRST, BS_CHANNELS_LAST);
  const int64_t inputs = channels_.in_channels, outputs = channels_.out_channels;
  const Images source = split(source_name(call.pass), call.source, call.axes, call.pass == BS_BPROP ? outputs : inputs);

  Measured measured{source.image.size, {}};
  if (call.pass == BS_UPDAT) {
    const Images gradient = split("output_gradient", call.operand, call.axes, outputs);
    check_dtype("output_gradient", call.operand, call);
    require(compatible(source.batch, gradient.batch), "output_gradient must have the input's batch size, ",
            source.batch, ", got ", gradient.batch);
    match_gradient(source.image, gradient.image);
    measured.result.rank = 1;
    measured.result.shape[0] = weights_;
  } else {
    check_vector("filter", call.operand, weights_);
    const bool is_rounded = call.operand.dtype == BS_FLOAT32 && element_bytes(call.source.dtype) == 2;
    if (!is_rounded) check_dtype("filter", call.operand, call);
    if (call.pass == BS_FPROP) {
      measured.result = join({source.batch, output_of(source.image)}, call.axes, outputs);
    } else {
      const Image input = input_of(call, source.image);
      match_gradient(input, source.image);
      measured = {input.size, join({source.batch, input}, call.axes, inputs)};
    }
  }
  measured.result.given = true;
  measured.result.dtype = call.source.dtype;
  if (call.result.given) check_like_result("the result", call.result, measured.result, call);
  check_epilogue(call, measured.result, call.pass == BS_BPROP ? inputs : outputs);
  return measured;
}

Dimensions Shapes::Image::listed() const {
  int first = 0;
  while (rank != BS_UNKNOWN && first < kImageAxes - rank && size[first] == 1) ++first;
  return {size.data() + first, kImageAxes - first};
}

Shapes::Images Shapes::split(const char* name, const bs_tensor& tensor, int32_t axes, int64_t channels) {
  check_fields(name, tensor);
  const int rank = tensor.rank;
  if (rank == BS_UNKNOWN) return {};
  require(3 <= rank && rank <= kImageAxes + 2, name, " must have rank 3 to ", kImageAxes + 2, ", got rank ", rank,
          " in shape ", shape_of(tensor));
  const bool last = axes == BS_CHANNELS_LAST;
  const int channel_axis = last ? rank - 1 : 1;
  require(compatible(tensor.shape[channel_axis], channels), name, " must have ", channels, " channels on axis ",
          channel_axis, ", got ", tensor.shape[channel_axis], " in shape ", shape_of(tensor));
  Image image{rank - 2, {1, 1, 1}};
  std::copy_n(tensor.shape + (last ? 1 : 2), image.rank, image.size.end() - image.rank);
  return {tensor.shape[0], image};
}

bs_tensor Shapes::join(const Images& images, int32_t axes, int64_t channels) {
  const Image& image = images.image;
  bs_tensor tensor{};
  tensor.rank = image.rank == BS_UNKNOWN ? BS_UNKNOWN : image.rank + 2;
  if (image.rank == BS_UNKNOWN) return tensor;
  const bool last = axes == BS_CHANNELS_LAST;
  tensor.shape[0] = images.batch;
  tensor.shape[last ? tensor.rank - 1 : 1] = channels;
  std::copy_n(image.size.end() - image.rank, image.rank, tensor.shape + (last ? 1 : 2));
  require(shape_of(tensor).fit_in(kMaxElements), "the result must have at most ", kMaxElements, " elements, got shape ",
          shape_of(tensor));
  return tensor;
}

void Shapes::check_rank_holds(const char* name, const Image& image) {
  for (int axis = 0; image.rank != BS_UNKNOWN && axis < kImageAxes - image.rank; ++axis) {
    require(compatible(image.size[axis], 1), "the ", name, " image has size ", Dimensions(image.size),
            ", so the tensors must have rank ", kImageAxes + 2 - axis, " or more, got rank ", image.rank + 2);
  }
}

Shapes::Image Shapes::output_of(const Image& input) const {
  const Image planned{input.rank, planned_input_};
  require(compatible(input.size, planned.size), "the input image must have size ", planned.listed(),
          ", which the plan was made for, got ", input.listed());
  const Image output{input.rank,
                     planned.size == kUnknownImageSize ? window_->output_size(input.size) : planned_output_};
  check_rank_holds("output", output);
  return output;
}

Shapes::Image Shapes::input_of(const bs_call& call, const Image& gradient) const {
  if (call.result.given && call.result.rank != BS_UNKNOWN) {
    return split("the result", call.result, call.axes, channels_.in_channels).image;
  }
  const Image planned{gradient.rank, planned_input_};
  check_rank_holds("input", planned);
  return planned;
}

void Shapes::match_gradient(const Image& input, const Image& gradient) const {
  require(compatible(input.rank, gradient.rank), "output_gradient must have rank ", input.rank + 2,
          " for an input image of size ", input.listed(), ", got rank ", gradient.rank + 2);
  const Image output = output_of(input);
  require(compatible(output.size, gradient.size), "output_gradient must have image size ", output.listed(),
          " for an input image of size ", input.listed(), ", got ", gradient.listed());
}

}  // namespace blocksparse
