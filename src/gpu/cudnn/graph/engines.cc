#include "gpu/cudnn/engines.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>

#include "core/error.h"
#include "core/plan.h"
#include "gpu/cudnn/errata.h"
#include "gpu/cudnn/graph/operation.h"

namespace blocksparse::cudnn {
namespace {

constexpr cudnnBackendNumericalNote_t kTransforms[] = {
    CUDNN_NUMERICAL_NOTE_FFT, CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13};

class ExecutionPlan final : public Engine {
 public:
  ExecutionPlan(Descriptor plan, std::string engine_name) : plan_(std::move(plan)) {
    plan_.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes);
    name = std::move(engine_name);
  }

  void run(void* stream, const Operands& operands, void* workspace) const override {
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::vector{kInputId, kFilterId, kOutputId})
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
             std::vector{operands.input, operands.filter, operands.output})
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace_bytes > 0 ? workspace : nullptr);
    plan_.execute(stream, pack.finalize());
  }

 private:
  const Descriptor plan_;
};

// This descriptor's type is 40 in cuDNN 9.10 and 38 in 9.29, and the library need not be that of our headers.
Descriptor describe_device(const char* properties) {
  for (const int type : {38, 40}) {
    std::optional<Descriptor> device;
    const auto fill = [&] {
      device.emplace(static_cast<cudnnBackendDescriptorType_t>(type))
          .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, std::strlen(properties), properties)
          .finalize();
    };
    if (guarded(fill) == BS_OK) return *device;
  }
  fail(BS_INVALID_ARGUMENT, "properties must be the JSON of a device as cuDNN ", library_version(), " writes it");
}

class GraphEngines final : public Engines {
 public:
  GraphEngines(const GroupedConvolution& convolution, const char* properties)
      : convolution_(convolution), graph_(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
    if (properties) device_ = describe_device(properties);
    graph_.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, make_operation(convolution));
    device_ ? void(graph_.finalize()) : finalize_with_handle(graph_, CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
    for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      unless_unsupported([&] { add_configurations(mode); });
    }
  }

  const Engine* at(size_t index) override {
    for (; index >= built_.size() && !configurations_.empty(); configurations_.pop_front()) {
      unless_unsupported([&] { build(configurations_.front()); });
    }
    return index < built_.size() ? &built_[index] : nullptr;
  }

 private:
  // The heuristics propose more than cuDNN can build.
  template <typename Body>
  static void unless_unsupported(Body body) {
    try {
      body();
    } catch (const Error& error) {
      if (error.status != BS_UNAVAILABLE) throw;
    }
  }

  static void finalize_with_handle(Descriptor& descriptor, cudnnBackendAttributeName_t name) {
    with_handle([&](cudnnHandle_t handle) { descriptor.set(name, CUDNN_TYPE_HANDLE, handle).finalize(); });
  }

  void add_configurations(cudnnBackendHeurMode_t mode) {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph_)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (device_) heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *device_);
    const int64_t count =
        heuristics.finalize().get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
    for (Descriptor& found : heuristics.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
      configurations_.push_back(std::move(found));
    }
  }

  bool is_allowed(cudnnBackendNumericalNote_t note) const {
    if (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) return convolution_.rules.allow_nondeterminism;
    if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
      return convolution_.call.dtype != BS_FLOAT32 || convolution_.rules.allow_tf32;
    // A transform would spoil a masked filter or one of a single sign (cpu/screening/screening.h), and the host cannot
    // look at the weights without waiting for the stream.
    if (std::count(std::begin(kTransforms), std::end(kTransforms), note)) return false;
    // Sums stay float32, and operands keep their type.
    return note != CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS && note != CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
  }

  void build(const Descriptor& configuration) {
    const Descriptor engine = configuration.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
    int64_t number = -1;
    engine.get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &number);
    if (is_known_faulty(convolution_, number, library_version())) return;
    std::string name = join("engine ", number);
    cudnnBackendNumericalNote_t notes[64];  // a newer library may know more than the headers do
    const int64_t count =
        engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::size(notes), notes);
    for (int64_t i = 0; i < std::min<int64_t>(count, std::size(notes)); ++i) {
      if (!is_allowed(notes[i])) return;
      if (notes[i] == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) name += ", tensor cores";
      if (notes[i] == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) name += ", not deterministic";
    }

    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
    if (device_) {
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *device_).finalize();
    } else {
      finalize_with_handle(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
    }
    built_.emplace_back(std::move(plan), std::move(name));
  }

  const GroupedConvolution convolution_;
  std::optional<Descriptor> device_;
  Descriptor graph_;
  std::deque<Descriptor> configurations_;  // not yet built
  std::deque<ExecutionPlan> built_;
};

}  // namespace

std::unique_ptr<Engines> Engines::find(const GroupedConvolution& convolution, const char* properties) {
  return std::make_unique<GraphEngines>(convolution, properties);
}

}  // namespace blocksparse::cudnn
