// cuDNN, as the rest of the core sees it. graph/ implements this on cuDNN's graph API, and graph/absent.cc stands in
// where its headers were not found. Failures to load or to plan are BS_UNAVAILABLE.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "core/problem.h"

namespace blocksparse::cudnn {

constexpr int64_t kAlignment = 16;

struct Window {
  // cuDNN takes two or three image axes.
  bool is_flat() const { return input_size[0] == 1 && output_size[0] == 1 && filter_size[0] == 1; }

  std::array<int64_t, 3> input_size, output_size, filter_size, strides, dilations, pad_before, pad_after;
};

// What decides whether an engine may run, besides the convolution itself.
struct EngineRules {
  int32_t architecture;  // of the GPU
  bool allow_tf32, allow_nondeterminism;
};

// A grouped convolution on dense tensors. With channels last, the filter is [output][tap][input].
struct GroupedConvolution {
  Problem call;
  Window window;
  int64_t groups, group_inputs, group_outputs;
  EngineRules rules;
};

struct Operands {
  void *input, *filter, *output;  // or their gradients
};

// A way to run a convolution.
class Engine {
 public:
  virtual ~Engine() = default;
  // On the current device.
  virtual void run(void* stream, const Operands& operands, void* workspace) const = 0;

  int64_t workspace_bytes = 0;
  std::string name;
};

// A convolution's engines, in the order of cuDNN's heuristics. Not thread-safe.
class Engines {
 public:
  // For the current device, or for the one that cuDNN's JSON `properties` describes.
  static std::unique_ptr<Engines> find(const GroupedConvolution& convolution, const char* properties);
  virtual ~Engines() = default;

  // Null past the end. Each is built when first asked for, which can take seconds.
  virtual const Engine* at(size_t index) = 0;
};

void suggest_library(const char* path);
int64_t library_version();
void start_on_current_device();

}  // namespace blocksparse::cudnn
