// A plain grouped convolution in float64, on tensors with any strides.
#include <algorithm>
#include <array>
#include <cmath>

#include "descriptor.h"

namespace stand_in {
namespace {

double widen(uint16_t bits, int fraction_bits) {
  const int most = (1 << (15 - fraction_bits)) - 1, exponent = bits >> fraction_bits & most;
  const int one = 1 << fraction_bits, fraction = bits % one;
  const double size =
      exponent == most ? (fraction ? NAN : INFINITY)
                       : std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - most / 2 - fraction_bits);
  return bits >> 15 ? -size : size;
}

uint16_t narrow(double value, int fraction_bits) {
  const int most = (1 << (15 - fraction_bits)) - 1, infinity = most << fraction_bits, sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return sign | infinity | std::isnan(value);
  const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + most / 2, 1);
  const int steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits + most / 2 - exponent));
  return sign | std::min(((exponent - 1) << fraction_bits) + steps, infinity);
}

std::vector<int64_t> filled(std::vector<int64_t> values, size_t size, size_t place, int64_t fill) {
  require(values.size() == size || values.size() == size - 1, "there must be two or three image axes");
  values.insert(values.begin() + place, size - values.size(), fill);
  return values;
}

// Always with three image axes. `values` is in row-major order of `sizes`.
struct Tensor {
  explicit Tensor(const Descriptor& from)
      : type(from.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE)),
        id(from.numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0)),
        alignment(from.numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT).at(0)),
        sizes(filled(from.numbers(CUDNN_ATTR_TENSOR_DIMENSIONS), 5, 2, 1)),
        strides(filled(from.numbers(CUDNN_ATTR_TENSOR_STRIDES), 5, 2, 0)) {}

  int64_t positions() const { return sizes[2] * sizes[3] * sizes[4]; }
  std::array<int64_t, 3> coordinates(int64_t position) const {
    return {position / sizes[4] / sizes[3], position / sizes[4] % sizes[3], position % sizes[4]};
  }

  void bind(const Descriptor& pack, bool is_read) {
    const std::vector<int64_t> ids = pack.numbers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    data = pack.list<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR)
               .at(std::find(ids.begin(), ids.end(), id) - ids.begin());
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0, "a tensor is less aligned than it was declared");
    values.assign(sizes[0] * sizes[1] * positions(), 0);
    if (!is_read) return;
    each([&](double& value, int64_t at) {
      value = type == CUDNN_DATA_DOUBLE  ? static_cast<double*>(data)[at]
              : type == CUDNN_DATA_FLOAT ? static_cast<float*>(data)[at]
                                         : widen(static_cast<uint16_t*>(data)[at], fraction_bits());
    });
  }

  void store() {
    each([&](double value, int64_t at) {
      if (type == CUDNN_DATA_DOUBLE) {
        static_cast<double*>(data)[at] = value;
      } else if (type == CUDNN_DATA_FLOAT) {
        static_cast<float*>(data)[at] = value;
      } else {
        static_cast<uint16_t*>(data)[at] = narrow(value, fraction_bits());
      }
    });
  }

  template <typename Body>
  void each(Body body) {
    for (size_t index = 0; index < values.size(); ++index) {
      int64_t at = 0, rest = index;
      for (int axis = 4; axis >= 0; rest /= sizes[axis--]) at += rest % sizes[axis] * strides[axis];
      body(values[index], at);
    }
  }

  int fraction_bits() const { return type == CUDNN_DATA_HALF ? 10 : 7; }

  const cudnnDataType_t type;
  const int64_t id, alignment;
  const std::vector<int64_t> sizes, strides;
  void* data = nullptr;
  std::vector<double> values{};
};

struct Names {
  cudnnBackendAttributeName_t convolution, x, w, y, alpha, beta;
};

const Names& names_of(const Descriptor& operation) {
#define BS_NAME(part) CUDNN_ATTR_OPERATION_CONVOLUTION_##part
  static const std::map<cudnnBackendDescriptorType_t, Names> names{
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       {BS_NAME(FORWARD_CONV_DESC), BS_NAME(FORWARD_X), BS_NAME(FORWARD_W), BS_NAME(FORWARD_Y), BS_NAME(FORWARD_ALPHA),
        BS_NAME(FORWARD_BETA)}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       {BS_NAME(BWD_DATA_CONV_DESC), BS_NAME(BWD_DATA_DX), BS_NAME(BWD_DATA_W), BS_NAME(BWD_DATA_DY),
        BS_NAME(BWD_DATA_ALPHA), BS_NAME(BWD_DATA_BETA)}},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       {BS_NAME(BWD_FILTER_CONV_DESC), BS_NAME(BWD_FILTER_X), BS_NAME(BWD_FILTER_DW), BS_NAME(BWD_FILTER_DY),
        BS_NAME(BWD_FILTER_ALPHA), BS_NAME(BWD_FILTER_BETA)}}};
#undef BS_NAME
  return names.at(operation.type);
}

struct Convolution {
  explicit Convolution(const Descriptor& operation)
      : names(names_of(operation)),
        window(operation.part(names.convolution)),
        x(operation.part(names.x)),
        w(operation.part(names.w)),
        y(operation.part(names.y)) {}

  // The input that an output reads through a tap, or -1.
  int64_t input_position(int64_t output, int64_t tap) const {
    int64_t position = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t at =
          y.coordinates(output)[axis] * strides[axis] + w.coordinates(tap)[axis] * dilations[axis] - before[axis];
      if (at < 0 || at >= x.sizes[2 + axis]) return -1;
      position = position * x.sizes[2 + axis] + at;
    }
    return position;
  }

  const Names& names;
  const Descriptor& window;
  Tensor x, w, y;
  const std::vector<int64_t> strides = filled(window.numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 3, 0, 1),
                             dilations = filled(window.numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS), 3, 0, 1),
                             before = filled(window.numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 3, 0, 0),
                             after = filled(window.numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS), 3, 0, 0);
};

}  // namespace

void check_convolution(const Descriptor& operation) {
  const Convolution c(operation);
  require(c.x.sizes[0] == c.y.sizes[0] && c.w.sizes[0] == c.y.sizes[1] && c.x.sizes[1] % c.w.sizes[1] == 0 &&
              c.y.sizes[1] % (c.x.sizes[1] / c.w.sizes[1]) == 0,
          "the batches or the channels disagree");
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t room =
        c.x.sizes[2 + axis] + c.before[axis] + c.after[axis] - (c.w.sizes[2 + axis] - 1) * c.dilations[axis];
    require(c.before[axis] >= 0 && c.after[axis] >= 0 && room > 0 &&
                (room - 1) / c.strides[axis] + 1 == c.y.sizes[2 + axis],
            "the image sizes disagree");
  }
  const bool is_double = c.x.type == CUDNN_DATA_DOUBLE;
  const auto factor = [&](cudnnBackendAttributeName_t name) {
    return is_double ? operation.value<double>(name, CUDNN_TYPE_DOUBLE)
                     : operation.value<float>(name, CUDNN_TYPE_FLOAT);
  };
  require(factor(c.names.alpha) == 1 && factor(c.names.beta) == 0, "the stand-in does not scale");
  require(c.window.value<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE) ==
              (is_double ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT),
          "the sums are too narrow");
  require(c.window.value<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE) ==
              CUDNN_CROSS_CORRELATION,
          "the stand-in does not flip filters");
}

void run_convolution(const Descriptor& operation, const Descriptor& variant_pack, bool is_wrong) {
  Convolution c(operation);
  Tensor& result = operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR         ? c.y
                   : operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR ? c.x
                                                                                                    : c.w;
  for (Tensor* tensor : {&c.x, &c.w, &c.y}) tensor->bind(variant_pack, tensor != &result);
  const int64_t inputs = c.w.sizes[1], outputs = c.y.sizes[1], group_outputs = outputs / (c.x.sizes[1] / inputs);
  for (int64_t position = 0; position < c.y.positions(); ++position) {
    for (int64_t tap = 0; tap < c.w.positions(); ++tap) {
      const int64_t read = c.input_position(position, tap);
      for (int64_t plane = 0; read >= 0 && plane < c.y.sizes[0] * outputs; ++plane) {
        const int64_t output = plane % outputs,
                      first = plane / outputs * c.x.sizes[1] + output / group_outputs * inputs;
        double& y = c.y.values[plane * c.y.positions() + position];
        for (int64_t input = 0; input < inputs; ++input) {
          double& x = c.x.values[(first + input) * c.x.positions() + read];
          double& w = c.w.values[(output * inputs + input) * c.w.positions() + tap];
          &result == &c.y ? y += x * w : &result == &c.x ? x += y * w : w += x * y;
        }
      }
    }
  }
  if (is_wrong) {
    for (double& value : result.values) value *= 1.25;
  }
  result.store();
}

}  // namespace stand_in
