// The stand-in's descriptors: maps of attributes.
#pragma once

#include <cudnn_graph.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace stand_in {

struct Refusal {
  cudnnStatus_t status;
  std::string cause;
};

inline void require(bool condition, const char* cause, cudnnStatus_t status = CUDNN_STATUS_BAD_PARAM) {
  if (!condition) throw Refusal{status, cause};
}

struct Descriptor {
  // Refuses a descriptor that has been destroyed.
  static Descriptor& at(void* handle);

  template <typename T>
  std::vector<T> list(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t expected) const {
    const auto found = attributes.find(name);
    require(found != attributes.end() && found->second.type == expected, "an attribute is missing or of another type");
    std::vector<T> values(found->second.bytes.size() / sizeof(T));
    std::memcpy(values.data(), found->second.bytes.data(), values.size() * sizeof(T));
    return values;
  }
  template <typename T>
  T value(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t expected) const {
    return list<T>(name, expected).at(0);
  }
  std::vector<int64_t> numbers(cudnnBackendAttributeName_t name) const { return list<int64_t>(name, CUDNN_TYPE_INT64); }
  const Descriptor& part(cudnnBackendAttributeName_t name) const {
    const Descriptor& found = at(value<void*>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR));
    require(found.is_final, "a part is not finalized");
    return found;
  }

  struct Attribute {
    cudnnBackendAttributeType_t type;
    std::string bytes;
  };

  cudnnBackendDescriptorType_t type;
  bool is_final = false;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes{};
};

// Refuses an operation whose sizes disagree.
void check_convolution(const Descriptor& operation);
void run_convolution(const Descriptor& operation, const Descriptor& variant_pack, bool is_wrong);

}  // namespace stand_in
