// cuDNN, opened at run time, and its descriptors.
#pragma once

#include <cudnn_graph.h>

#include <functional>
#include <memory>
#include <vector>

namespace blocksparse::cudnn {

// Calls body(handle) with the current device's handle, which no other thread uses meanwhile.
void with_handle(const std::function<void(cudnnHandle_t)>& body);

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const std::vector<T>& values) {
    return set(name, type, values.size(), values.data());
  }
  template <typename T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, 1, &value);
  }
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                  const void* values);
  // Keeps `part` alive as long as this.
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& part);
  Descriptor& finalize();

  // Returns how many values there are, and stores up to `room` of them.
  int64_t get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room, void* values) const;
  std::vector<Descriptor> get(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type, int64_t room) const;

  // Runs this execution plan.
  void execute(void* stream, const Descriptor& variant_pack) const;

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

}  // namespace blocksparse::cudnn
