#include "node.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "errors.h"
#include "tensorflow/core/platform/errors.h"

namespace blocksparse {
namespace {

// In the order of the core's enumerations.
constexpr const char* kActivations[] = {"linear", "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu"};
constexpr const char* kVectors[] = {"scale", "bias", "gamma", "beta", "mean", "variance"};
constexpr const char* kAlgorithms[] = {"auto", "direct"};
constexpr const char* kPreferences[] = {"fastest", "autotune", "limited_workspace", "no_workspace"};
static_assert(std::size(kActivations) == BS_ACTIVATION_COUNT && std::size(kVectors) == BS_VECTOR_COUNT);

absl::Status Choose(const char* attribute, const std::string& name, absl::Span<const char* const> names,
                    int32_t& code) {
  code = std::find(names.begin(), names.end(), name) - names.begin();
  if (code < static_cast<int32_t>(names.size())) return absl::OkStatus();
  return Invalid(attribute, " must be one of ", absl::StrJoin(names, ", "), ", got ", name);
}

int32_t CoreType(tensorflow::DataType type) {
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
      return -1;
  }
}

}  // namespace

// Gives an empty value for an attribute that is missing, and remembers its name.
class Node::Attributes {
 public:
  explicit Attributes(const Find& find) : find_(find) {}

  const tensorflow::AttrValue& operator[](const char* name) {
    if (const tensorflow::AttrValue* found = find_(name)) return *found;
    missing_ = name;
    return tensorflow::AttrValue::default_instance();
  }

  const char* missing() const { return missing_; }

 private:
  const Find& find_;
  const char* missing_ = nullptr;
};

absl::Status Node::Read(const OpKind& kind, const Find& find) {
  Attributes attributes(find);
  TF_RETURN_IF_ERROR(ReadTables(attributes["channel_tables"].s(), channel_tables_));
  TF_RETURN_IF_ERROR(ReadTables(attributes["image_tables"].s(), image_tables_));
  TF_RETURN_IF_ERROR(ReadTables(attributes["route_tables"].s(), route_tables_));
  call_.struct_size = sizeof call_;
  call_.pass = kind.pass;
  call_.axes = attributes["data_format"].s() == "channels_last" ? BS_CHANNELS_LAST : BS_CHANNELS_FIRST;
  call_.cuda.workspace_byte_limit = attributes["workspace_byte_limit"].i();
  roles_ = {kSource, kOperand};
  if (kind.pass == BS_BPROP) roles_.push_back(kImageSize);

  absl::Status status = ReadWindow(attributes);
  status.Update(Choose("cudnn_prefer", attributes["cudnn_prefer"].s(), kPreferences, call_.cuda.cudnn_prefer));
  status.Update(Choose("algorithm", attributes["algorithm"].s(), kAlgorithms, call_.algorithm));
  if (kind.pass != BS_UPDAT) {
    status.Update(Choose("activation", attributes["activation"].s(), kActivations, call_.activation));
    status.Update(kind.is_fused ? ReadEpilogue(attributes) : ReadBias(attributes));
  }
  for (size_t input = 0; input < roles_.size(); ++input) {
    if (roles_[input] == kOperand || roles_[input] < BS_VECTOR_COUNT) weight_inputs_.push_back(input);
  }
  return attributes.missing() ? Invalid("the op lacks its attribute ", attributes.missing()) : status;
}

absl::Status Node::ReadTables(const std::string& attribute, bs_bytes& tables) {
  const std::string* bytes = &attribute;
  if (LentTables::IsToken(attribute)) {
    bytes = lent_.emplace_back(LentTables::Get().Find(attribute)).get();
    if (!bytes) return Invalid("an eager op must run in the process of its layer or op object, and while that exists");
  }
  tables = {bytes->data(), bytes->size()};
  return absl::OkStatus();
}

absl::Status Node::ReadWindow(Attributes& attributes) {
  for (const auto& [name, numbers] :
       {std::pair("filter_size", window_.filter_size), std::pair("strides", window_.strides),
        std::pair("dilations", window_.dilations)}) {
    const auto& given = attributes[name].list().i();
    if (given.size() != 3) return Invalid(name, " must hold 3 numbers, got (", absl::StrJoin(given, ", "), ")");
    std::copy(given.begin(), given.end(), numbers);
  }
  const std::string& padding = attributes["padding"].s();
  const auto& sides = attributes["explicit_paddings"].list().i();
  window_.same_padding = padding == "SAME";
  if (const int expected = window_.same_padding ? 0 : 6; sides.size() != expected) {
    return Invalid("explicit_paddings must hold ", expected, " numbers with padding ", padding, ", got ", sides.size());
  }
  for (int side = 0; side < sides.size(); ++side) window_.padding[side / 2][side % 2] = sides[side];
  return absl::OkStatus();
}

absl::Status Node::ReadBias(Attributes& attributes) {
  const int64_t count = attributes["bias_count"].i();
  if (count > 1) return Invalid("bias must list 0 or 1 tensors, got ", count);
  if (count == 1) roles_.push_back(BS_BIAS);
  return absl::OkStatus();
}

absl::Status Node::ReadEpilogue(Attributes& attributes) {
  const int64_t residuals = attributes["residual_count"].i();
  if (residuals > 1) return Invalid("residual must list 0 or 1 tensors, got ", residuals);
  if (residuals == 1) roles_.push_back(kResidual);

  const auto& names = attributes["vector_names"].list().s();
  if (const int count = attributes["vector_types"].list().type_size(); names.size() != count) {
    return Invalid("vector_names must name each of the ", count, " vectors, got ", names.size(), " names");
  }
  for (const std::string& name : names) {
    int32_t vector;
    TF_RETURN_IF_ERROR(Choose("each of vector_names", name, kVectors, vector));
    if (std::count(roles_.begin(), roles_.end(), vector)) return Invalid("vector_names lists ", name, " twice");
    roles_.push_back(vector);
  }

  const std::string& epsilon = attributes["epsilon"].s();
  if (!absl::SimpleAtod(epsilon, &call_.epsilon)) return Invalid("epsilon must spell a number, got ", epsilon);
  // The gradient reads the side of zero from the output.
  call_.slope = attributes["negative_slope"].f();
  if (call_.slope < 0) return Invalid("negative_slope must be 0 or more, got ", call_.slope);
  prepares_ = attributes["prepare"].b();
  input_holders_ = attributes["input_holders"].i();
  return absl::OkStatus();
}

absl::Status Node::Create(Convolution& convolution) const {
  const bs_convolution_spec own = spec();
  bs_convolution* created = nullptr;
  TF_RETURN_IF_ERROR(FromCore(bs_convolution_create(&own, &created)));
  convolution.reset(created);
  return absl::OkStatus();
}

bs_tensor* Node::TensorOf(int input, bs_call& call) const {
  switch (const int role = roles_[input]) {
    case kSource:
      return &call.source;
    case kOperand:
      return &call.operand;
    case kResidual:
      return &call.residual;
    case kImageSize:
      return nullptr;
    default:
      return &call.vectors[role];
  }
}

bs_tensor Describe(tensorflow::DataType type, absl::Span<const int64_t> shape, void* data) {
  bs_tensor tensor{true, CoreType(type), static_cast<int32_t>(shape.size()), false, {}, {}, data};
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), BS_MAX_RANK), tensor.shape);
  return tensor;
}

absl::Status SetImageSize(absl::Span<const int64_t> size, bs_call& call) {
  if (size.empty() || size.size() > 3) return Invalid("image_size must hold 1 to 3 numbers, got ", size.size());
  bs_tensor& result =
      call.result = {true, call.source.dtype, static_cast<int32_t>(size.size() + 2), false, {}, {}, nullptr};
  std::fill_n(result.shape, result.rank, BS_UNKNOWN);
  std::copy(size.begin(), size.end(), result.shape + (call.axes == BS_CHANNELS_LAST ? 1 : 2));
  return absl::OkStatus();
}

absl::Status SetImageSize(absl::Span<const int64_t> shape, const void* numbers, bs_call& call) {
  if (shape.size() != 1) return Invalid("image_size must be a vector of 1 to 3 numbers, got rank ", shape.size());
  const absl::Span<const int64_t> size(static_cast<const int64_t*>(numbers), shape[0]);
  for (const int64_t length : size) {
    if (length < 1) return Invalid("image_size must hold positive numbers, got ", length);
  }
  return SetImageSize(size, call);
}

}  // namespace blocksparse
