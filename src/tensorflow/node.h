// How the ops declared in ops.cc lay out their inputs and attributes.
#ifndef BLOCKSPARSE_TENSORFLOW_NODE_H_
#define BLOCKSPARSE_TENSORFLOW_NODE_H_

#include <vector>

#include "convolution.h"
#include "errors.h"
#include "tensorflow/core/framework/attr_value.pb.h"

namespace blocksparse {

inline constexpr int kSourceInput = 0, kOperandInput = 1, kImageSizeInput = 2;
constexpr int BiasInput(bs_pass pass) { return pass == BS_BPROP ? 3 : 2; }

// The op's definition allows no other name.
inline bs_cudnn_preference PreferenceNamed(std::string_view name) {
  if (name == "autotune") return BS_AUTOTUNE;
  if (name == "limited_workspace") return BS_LIMITED_WORKSPACE;
  return name == "no_workspace" ? BS_NO_WORKSPACE : BS_FASTEST;
}

inline absl::StatusOr<bs_dtype> CoreType(tensorflow::DataType type) {
  switch (type) {
    case tensorflow::DT_FLOAT:
      return BS_FLOAT32;
    case tensorflow::DT_HALF:
      return BS_FLOAT16;
    case tensorflow::DT_BFLOAT16:
      return BS_BFLOAT16;
    case tensorflow::DT_DOUBLE:
      return BS_FLOAT64;
    default:
      return Invalid("T must be half, bfloat16, float or double, got ", tensorflow::DataType_Name(type));
  }
}

// The contents of the input `image_size`, which has the given shape.
inline absl::StatusOr<Dimensions> ImageSizeFrom(const Dimensions& shape, const int64_t* numbers) {
  if (shape.size() != 1 || shape[0] > kAxes) {
    return Invalid("image_size must be a vector of 1 to ", kAxes, " numbers, got shape ", Format(shape));
  }
  Dimensions sizes(numbers, numbers + shape[0]);
  for (const int64_t size : sizes) {
    if (size < 1) return Invalid("image_size must hold positive numbers, got ", size);
  }
  return sizes;
}

// `find` gives a name's AttrValue or null. GetAttr would copy the tables, which can take megabytes.
template <typename Find>
absl::StatusOr<Attributes> ReadAttributes(bs_pass pass, Find find) {
  const char* missing = nullptr;
  const auto value = [&](const char* name) -> const tensorflow::AttrValue& {
    if (const tensorflow::AttrValue* found = find(name)) return *found;
    missing = name;
    return tensorflow::AttrValue::default_instance();
  };
  const auto numbers = [&](const char* name) {
    const auto& list = value(name).list().i();
    return std::vector<int64_t>(list.begin(), list.end());
  };

  Attributes attributes;
  attributes.channel_tables = value("channel_tables").s();
  attributes.image_tables = value("image_tables").s();
  attributes.route_tables = value("route_tables").s();
  attributes.cudnn = {PreferenceNamed(value("cudnn_prefer").s()), value("workspace_byte_limit").i()};
  attributes.window.filter_size = numbers("filter_size");
  attributes.window.strides = numbers("strides");
  attributes.window.dilations = numbers("dilations");
  attributes.window.padding = value("padding").s();
  attributes.window.explicit_paddings = numbers("explicit_paddings");
  attributes.layout = value("data_format").s() == "channels_last" ? BS_CHANNELS_LAST : BS_CHANNELS_FIRST;
  if (pass != BS_UPDAT) {
    attributes.bias_count = value("bias_count").i();
    attributes.activation = value("activation").s() == "relu" ? BS_RELU : BS_LINEAR;
  }
  if (missing) return Invalid("the op lacks its attribute ", missing);
  return attributes;
}

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_NODE_H_
