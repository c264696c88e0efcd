#include "onnxruntime/runtime.h"

#include <algorithm>
#include <cstring>

namespace blocksparse::ort {

Api api;

void bind_api(const OrtApi* table) {
#define BS_BIND(slot, name, ...) \
  std::memcpy(&api.name, reinterpret_cast<const char*>(table) + slot * sizeof api.name, sizeof api.name);
  BS_ORT_FUNCTIONS(BS_BIND)
#undef BS_BIND
}

void check(OrtStatus* status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw Error(BS_INTERNAL, api.GetErrorMessage(status));
}

void check(bs_status status) {
  if (status != BS_OK) throw Error(status, bs_last_error());
}

bool succeeded(OrtStatus* status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = checked_product("the size of a tensor", {count, size});
  return count;
}

Tensor::Tensor(const OrtValue* value) {
  if (!value) return;
  OrtTensorTypeAndShapeInfo* info;
  check(api.GetTensorTypeAndShape(value, &info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank;
  check(api.GetTensorElementType(info, &type));
  check(api.GetDimensionsCount(info, &rank));
  shape.resize(rank);
  check(api.GetDimensions(info, shape.data(), rank));
  check(api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
}

bs_tensor Tensor::for_core(int32_t dtype) const {
  require(shape.size() <= BS_MAX_RANK, "a tensor must have at most ", BS_MAX_RANK, " axes, got ", shape.size());
  bs_tensor tensor{bool(*this), dtype, static_cast<int32_t>(shape.size()), false, {}, {}, data};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

}  // namespace blocksparse::ort
