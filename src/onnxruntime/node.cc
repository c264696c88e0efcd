#include "onnxruntime/node.h"

#include <cstring>

#include "core/tables.h"

namespace blocksparse::ort {
namespace {

// read(text, size) gives the size, with the final zero, if the text is null.
template <typename Read>
std::optional<std::string> read_text(Read read) {
  size_t size = 0;
  if (!succeeded(read(nullptr, &size))) return std::nullopt;
  std::string text(size, '\0');
  check(read(text.data(), &size));
  text.pop_back();
  return text;
}

}  // namespace

std::string Node::name() const {
  return read_text([&](char* text, size_t* size) { return api.KernelInfo_GetNodeName(info_, text, size); })
      .value_or("");
}

int64_t Node::integer(const char* name, int64_t absent) const {
  int64_t value;
  return succeeded(api.KernelInfoGetAttribute_int64(info_, name, &value)) ? value : absent;
}

float Node::real(const char* name, float absent) const {
  float value;
  return succeeded(api.KernelInfoGetAttribute_float(info_, name, &value)) ? value : absent;
}

std::string Node::text(const char* name, const char* absent) const {
  const auto read = [&](char* text, size_t* size) {
    return api.KernelInfoGetAttribute_string(info_, name, text, size);
  };
  return read_text(read).value_or(absent);
}

Shape Node::integers(const char* name) const {
  size_t count = 0;
  if (!succeeded(api.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count)) || count == 0) return {};
  Shape values(count);
  check(api.KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
  return values;
}

int Node::choice(const char* name, std::initializer_list<const char*> choices) const {
  const std::string given = text(name, *choices.begin());
  std::string known;
  for (const char* const& option : choices) {
    if (given == option) return &option - choices.begin();
    known += (known.empty() ? "" : ", ") + std::string(option);
  }
  fail(BS_INVALID_ARGUMENT, name, " must be one of ", known, ", got \"", given, "\"");
}

int32_t Node::activation() const {
  static_assert(BS_ACTIVATION_COUNT == 7, "name the new activation");
  return choice("activation", {"linear", "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu"});
}

std::string Node::tables(const char* name) const {
  OrtAllocator* heap;
  check(api.GetAllocatorWithDefaultOptions(&heap));
  OrtValue* value;
  require(succeeded(api.KernelInfoGetAttribute_tensor(info_, name, heap, &value)), "the tensor attribute ", name,
          " is missing or damaged; compile the original model again");
  const Owned<OrtValue> owned(value, api.ReleaseValue);
  const Tensor tensor(value);
  // The core also takes tables that have no checksum, so a flipped bit in the checksum's own number would pass there.
  int32_t head[4] = {};
  const size_t size = tensor.type == kUint8 ? element_count(tensor.shape) : 0;
  if (size >= sizeof head) std::memcpy(head, tensor.data, sizeof head);
  require(head[3] == kChecksum, "the attribute ", name,
          " is damaged: it must be bytes that start with a checksum; compile the original model again");
  return {tensor.as<char>(), size};
}

Tensor Node::constant(size_t index, const char* name) const {
  size_t count;
  check(api.KernelInfo_GetInputCount(info_, &count));
  const auto read = [&](char* text, size_t* size) { return api.KernelInfo_GetInputName(info_, index, text, size); };
  if (index >= count || read_text(read).value_or("").empty()) return {};
  int is_constant = false;
  const OrtValue* value = nullptr;
  check(api.KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  require(is_constant && value, "the input ", name,
          " is packed once, so it must be an initializer, and no input of the graph");
  return Tensor(value);
}

Owned<OrtAllocator> Node::allocator() const {
  OrtAllocator* allocator;
  check(api.KernelInfoGetAllocator(info_, kDefaultMemory, &allocator));
  return {allocator, api.ReleaseAllocator};
}

}  // namespace blocksparse::ort
