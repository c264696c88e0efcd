// What a node says of itself as its file is loaded: its attributes and its constant inputs.
#pragma once

#include <optional>
#include <string>

#include "onnxruntime/runtime.h"

namespace blocksparse::ort {

class Node {
 public:
  explicit Node(const OrtKernelInfo* info) : info_(info) {}

  std::string name() const;

  int64_t integer(const char* name, int64_t absent) const;
  float real(const char* name, float absent) const;
  std::string text(const char* name, const char* absent) const;
  Shape integers(const char* name) const;  // empty if absent
  // The index of a text attribute among `choices`. The first is the default.
  int choice(const char* name, std::initializer_list<const char*> choices) const;
  // The attribute "activation", as a bs_activation.
  int32_t activation() const;
  // A tensor of bytes that lut/packing.py has written, with its checksum, which the core verifies.
  std::string tables(const char* name) const;

  // An input that must be an initializer if the node has it. It lives as long as the session.
  Tensor constant(size_t index, const char* name) const;

  // The session's own, which keeps memory from run to run.
  Owned<OrtAllocator> allocator() const;

 private:
  const OrtKernelInfo* info_;
};

}  // namespace blocksparse::ort
