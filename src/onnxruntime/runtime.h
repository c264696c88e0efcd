// Calling the runtime and the core, whose failures both become exceptions, and the tensors that pass between them.
#pragma once

#include <memory>
#include <vector>

#include "blocksparse_call.h"
#include "core/error.h"
#include "onnxruntime/c_api.h"

namespace blocksparse::ort {

// Filled once, by bind_api.
extern Api api;
void bind_api(const OrtApi* table);

void check(OrtStatus* status);
void check(bs_status status);
// Releases the status of a call that may fail, such as the search for an attribute.
bool succeeded(OrtStatus* status);

// An object of the runtime's, with the function of `api` that releases it.
template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

using Shape = std::vector<int64_t>;
std::string to_text(const Shape& shape);
int64_t element_count(const Shape& shape);

// A view of a dense tensor, which is false for an optional input that is absent.
struct Tensor {
  Tensor() = default;
  explicit Tensor(const OrtValue* value);
  Tensor(ElementType element_type, Shape sizes, void* memory)
      : type(element_type), shape(std::move(sizes)), data(memory) {}

  explicit operator bool() const { return type != kAnyType; }
  template <typename Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }
  bs_tensor for_core(int32_t dtype = BS_FLOAT32) const;

  ElementType type = kAnyType;
  Shape shape;
  void* data = nullptr;
};

}  // namespace blocksparse::ort
