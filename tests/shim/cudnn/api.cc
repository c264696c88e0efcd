// Stands in for as much of cuDNN as the core uses, with the engines that a test scripts. ../README.md has the rest.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "descriptor.h"

struct cudnnContext {
  cudaStream_t stream;
};

namespace stand_in {
namespace {

// As in tests/cuda/stand_in.py.
struct Engine {
  int64_t workspace_bytes;
  bool is_fallback, is_unbuildable, is_nondeterministic, uses_tensor_cores, converts_inputs, reduces_precision;
  bool uses_fft, uses_winograd, is_wrong;
};
// Hears of each run, and gives its status.
using Watcher = cudnnStatus_t (*)(int64_t engine, void* stream);

// Never destroyed, since plans may outlive static destructors.
auto& mutex = *new std::mutex;
auto& descriptors = *new std::map<void*, std::unique_ptr<Descriptor>>;
auto& engines = *new std::vector<Engine>{Engine{}};
Watcher watcher = nullptr;
constexpr size_t kUsualVersion = 92900;
size_t version = kUsualVersion;
thread_local std::string last_cause;

template <typename Body>
cudnnStatus_t api_call(Body body) {
  const std::lock_guard lock(mutex);
  try {
    body();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    last_cause = refusal.cause;
    return refusal.status;
  }
}

size_t bytes_of(cudnnBackendAttributeType_t type) {
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                       type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return is_wide ? 8 : type == CUDNN_TYPE_CHAR ? 1 : 4;
}

void put(Descriptor& into, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
         const void* values) {
  into.attributes[name] = {type, count ? std::string(static_cast<const char*>(values), count * bytes_of(type)) : ""};
}

int64_t engine_of(const Descriptor& configuration) { return configuration.numbers(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)[0]; }

void finalize(Descriptor& own) {
  if (own.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) check_convolution(own.part(CUDNN_ATTR_OPERATIONGRAPH_OPS));
  if (own.type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return;
  require(own.attributes.count(CUDNN_ATTR_EXECUTION_PLAN_HANDLE) !=
              own.attributes.count(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP),
          "a plan needs either a handle or a described device");
  const Engine& engine = engines.at(engine_of(own.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)));
  require(!engine.is_unbuildable, "the engine cannot be built", CUDNN_STATUS_NOT_SUPPORTED);
  put(own, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &engine.workspace_bytes);
}

// Fills the caller's configurations, and returns how many there are.
int64_t propose(const Descriptor& heuristics, int64_t room, void** into) {
  const auto mode = heuristics.value<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE);
  int64_t count = 0;
  for (int64_t index = 0; index < static_cast<int64_t>(engines.size()); ++index) {
    const Engine& engine = engines[index];
    if (engine.is_fallback != (mode == CUDNN_HEUR_MODE_FALLBACK) || count++ >= room) continue;
    std::vector<cudnnBackendNumericalNote_t> notes;
    if (engine.is_nondeterministic) notes.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
    if (engine.uses_tensor_cores) notes.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    if (engine.converts_inputs) notes.push_back(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS);
    if (engine.uses_fft) notes.push_back(CUDNN_NUMERICAL_NOTE_FFT);
    if (engine.uses_winograd) notes.push_back(CUDNN_NUMERICAL_NOTE_WINOGRAD);
    if (engine.reduces_precision) notes.push_back(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
    Descriptor& configuration = Descriptor::at(into[count - 1]);
    require(configuration.type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, "the results are configurations");
    configuration.attributes = heuristics.attributes;
    configuration.is_final = true;
    put(configuration, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &index);
    put(configuration, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes.size(), notes.data());
  }
  return count;
}

}  // namespace

Descriptor& Descriptor::at(void* handle) {
  require(descriptors.count(handle), "the descriptor does not exist");
  return *descriptors[handle];
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

// Engines in the order of the heuristics, for the plans that are built from now on.
void stand_in_script(const Engine* scripted, int64_t count, Watcher new_watcher) {
  const std::lock_guard lock(mutex);
  engines.assign(scripted, scripted + count);
  watcher = new_watcher;
}

int64_t stand_in_live_descriptors() {
  const std::lock_guard lock(mutex);
  return descriptors.size();
}

// Zero for the usual one.
void stand_in_claim_version(int64_t claimed) { version = claimed ? claimed : kUsualVersion; }

size_t cudnnGetVersion() { return version; }

const char* cudnnGetErrorString(cudnnStatus_t) { return "a refusal of the stand-in:"; }

void cudnnGetLastErrorString(char* message, size_t size) { std::snprintf(message, size, "%s", last_cause.c_str()); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return api_call([&] { *handle = new cudnnContext{}; });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return api_call([&] { handle->stream = stream; });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* handle) {
  return api_call([&] {
    static uintptr_t made = 0;  // no handle is used twice, so a stale one is always noticed
    *handle = reinterpret_cast<void*>(++made);
    descriptors[*handle].reset(new Descriptor{type});
  });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  return api_call([&] {
    if (!descriptors.erase(handle)) std::abort();  // a destructor would drop the status
  });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  return api_call([&] {
    require(!Descriptor::at(handle).is_final, "the descriptor is finalized");
    put(Descriptor::at(handle), name, type, count, values);
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  return api_call([&] {
    finalize(Descriptor::at(handle));
    Descriptor::at(handle).is_final = true;
  });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  return api_call([&] {
    const Descriptor& own = Descriptor::at(handle);
    require(own.is_final, "the descriptor is not finalized");
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
      *count = propose(own, room, static_cast<void**>(values));
    } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
      Descriptor::at(*static_cast<void**>(values)) = {CUDNN_BACKEND_ENGINE_DESCRIPTOR, true, own.attributes};
      *count = 1;
    } else {
      require(own.attributes.count(name) && own.attributes.at(name).type == type, "there is no such attribute");
      const std::string& bytes = own.attributes.at(name).bytes;
      *count = bytes.size() / bytes_of(type);
      bytes.copy(static_cast<char*>(values), room * bytes_of(type));
    }
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  return api_call([&] {
    const Descriptor &plan = Descriptor::at(plan_handle), &pack = Descriptor::at(pack_handle);
    require(plan.is_final && pack.is_final, "the plan or the variant pack is not finalized");
    const Descriptor& configuration = plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    const int64_t bytes = plan.numbers(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)[0];
    auto* workspace = pack.value<unsigned char*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR);
    require(reinterpret_cast<uintptr_t>(workspace) % 128 == 0, "the workspace is not aligned");
    // Both before and after, which spoils any operand or result that the workspace overlaps.
    std::fill_n(workspace, bytes, 0xFF);
    run_convolution(configuration.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).part(CUDNN_ATTR_OPERATIONGRAPH_OPS), pack,
                    engines.at(engine_of(configuration)).is_wrong);
    std::fill_n(workspace, bytes, 0xFF);
    const cudnnStatus_t status = watcher ? watcher(engine_of(configuration), handle->stream) : CUDNN_STATUS_SUCCESS;
    require(status == CUDNN_STATUS_SUCCESS, "a planted failure", status);
  });
}
}
