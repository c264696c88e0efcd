// What an operator is to the library. Each is a file in operators/, with a Kernel and a Registration of it:
//
//   const Registration kRelu({"Relu", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<Relu>});
//
// Its constructor and its `run` report a failure by throwing. No exception reaches the runtime.
#pragma once

#include "onnxruntime/node.h"

namespace blocksparse::ort {

// One run of one node.
class Run {
 public:
  Run(OrtKernelContext* context, const bs_threads& lent, OrtAllocator* arena);

  Tensor input(size_t index) const;
  Tensor output(const Shape& shape) const;
  // On the CPU, with these threads and this allocator, and no tensors yet.
  bs_call call() const;
  std::shared_ptr<void> scratch(size_t bytes) const;

  const bs_threads threads;
  const bs_allocator allocator;

 private:
  OrtKernelContext* context_;
};

// A node of a loaded model. Any number of threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Run& run) const = 0;
};

template <typename Derived>
std::unique_ptr<Kernel> make_kernel(const Node& node) {
  return std::make_unique<Derived>(node);
}

struct Input {
  ElementType type;
  Presence presence = kRequired;
};

struct Operator {
  const char* name;
  int64_t format_version;  // the newest that it reads. Every node has its own in an attribute of this name
  std::vector<Input> inputs;
  ElementType output;
  std::unique_ptr<Kernel> (*make)(const Node&);
  size_t (*overwrites)(int** inputs, int** outputs) = nullptr;  // may_overwrite<input>, or null
};

// Lets the runtime put the output over this input, if nothing else reads it and their shapes are known to be equal.
template <int kInput>
size_t may_overwrite(int** inputs, int** outputs) {
  static int input = kInput, output = 0;
  *inputs = &input, *outputs = &output;
  return 1;
}

// Adds an operator to the domain. It must be a static object.
class Registration : CustomOp {
 public:
  explicit Registration(Operator description);

  static void add_all_to(OrtCustomOpDomain* domain);

 private:
  static const Operator& of(const CustomOp* op) { return static_cast<const Registration*>(op)->operator_; }

  const Operator operator_;
  const Registration* const previous_;
};

// Runs the body, and returns null or what it threw, after `prefix`.
template <typename Body>
OrtStatus* as_status(const char* prefix, Body body) noexcept {
  const auto status = [&](ErrorCode code, const char* cause) {
    char message[2048];
    std::snprintf(message, sizeof message, "%s%s", prefix, cause);
    return api.CreateStatus(code, message);
  };
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return status(error.status == BS_INVALID_ARGUMENT ? kInvalidArgument : kFail, error.what());
  } catch (const std::bad_alloc&) {
    return status(kFail, "out of host memory");
  } catch (const std::exception& error) {
    return status(kFail, error.what());
  }
}

}  // namespace blocksparse::ort
