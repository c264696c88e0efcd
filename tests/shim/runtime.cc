// The runtime's calls. Each does its work at once.
#include <cuda.h>
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "shim/counting.h"
#include "shim/device.h"
#include "shim/graph.h"
#include "shim/mapping.h"

struct CUevent_st {
  std::optional<std::chrono::steady_clock::time_point> time;
};

struct CUstream_st {};

struct CUuserObject_st {
  std::function<void()> destroy;
};

namespace shim {
namespace {

constexpr size_t kSharedBytesWithoutAsking = 48 << 10;
// Larger allocations start as zeros, so that a test can use the two ends of a huge tensor.
constexpr size_t kMostPoisonedBytes = size_t{1} << 30;

struct Allocation {
  Allocation(size_t size, int owner) : memory(size, 256), bytes(size), device(owner) { counters.live_bytes += bytes; }
  ~Allocation() { counters.live_bytes -= bytes; }
  Mapping memory;
  size_t bytes;
  int device;
};

// Never destroyed, since plans may outlive static destructors.
auto& allocations = *new std::map<const void*, std::unique_ptr<Allocation>>;
auto& allowed_shared_bytes = *new std::map<std::pair<int, AnyKernel>, size_t>;
auto& made_streams = *new std::set<cudaStream_t>;  // which no capture covers

// The driver keeps a thread's context. Without one, the runtime falls back on the last device that it was told of.
thread_local int current_device = 0;
thread_local bool has_context = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local cudaError_t last_error = cudaSuccess;
thread_local char last_cause[256];

struct Refusal {
  cudaError_t code;
  std::string cause;
};

void require(bool condition, cudaError_t code, const char* cause) {
  if (!condition) throw Refusal{code, cause};
}

template <typename Body>
cudaError_t runtime_call(Body body, cudaError_t planted_code = cudaErrorUnknown) {
  const std::lock_guard lock(device_mutex);
  ++counters.calls;
  try {
    if (settings.failing_code) planted_code = static_cast<cudaError_t>(settings.failing_code);
    require(settings.failing_call == 0 || --settings.failing_call > 0, planted_code, "a planted failure");
    require(settings.devices > 0, cudaErrorNoDevice, "no CUDA-capable device is detected");
    require(!settings.has_lost_context, cudaErrorIllegalAddress, "an illegal memory access was encountered");
    body();
    return cudaSuccess;
  } catch (const Refusal& refusal) {
    std::snprintf(last_cause, sizeof last_cause, "%s", refusal.cause.c_str());
    return last_error = refusal.code;
  }
}

const Allocation* allocation_of(const void* address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation* allocation = (--after)->second.get();
  return allocation->memory.holds(address, 0) ? allocation : nullptr;
}

void require_whole(const void* address, size_t bytes) {
  const Allocation* allocation = allocation_of(address);
  require(address && (!allocation || allocation->memory.holds(address, bytes)), cudaErrorInvalidValue,
          "a range is null or passes the end of its allocation");
}

void require_device(int device) {
  require(device >= 0 && device < settings.devices, cudaErrorInvalidDevice, "invalid device ordinal");
}

// As cudaSetDevice does from CUDA 12 on, and any call that works on the device.
void make_context() {
  has_context = true;
  counters.devices_with_contexts |= int64_t{1} << current_device;
}

void use(cudaStream_t stream) {
  make_context();
  counters.default_stream_uses += !stream;
}

bool is_captured(cudaStream_t stream) { return settings.capturing && !made_streams.count(stream); }

void ruin_capture_if(bool condition) {
  counters.ruined_captures += condition;
  require(!condition, cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
}

// For the calls that CUDA forbids during any stream's capture, unless the thread has relaxed that.
void require_no_capture() { ruin_capture_if(settings.capturing && capture_mode != cudaStreamCaptureModeRelaxed); }

void use_pool(cudaStream_t stream) {
  require(settings.memory_pools, cudaErrorInvalidValue, "the device has no memory pools");
  use(stream);
}

void* allocate(size_t bytes) {
  make_context();
  if (bytes == 0) return nullptr;
  const size_t free_bytes = std::max<int64_t>(settings.memory_bytes - counters.live_bytes, 0);
  require(bytes <= free_bytes, cudaErrorMemoryAllocation, "out of memory");
  auto allocation = std::make_unique<Allocation>(bytes, current_device);
  if (bytes <= kMostPoisonedBytes) allocation->memory.fill_with_nan();
  void* start = allocation->memory.start();
  allocations[start] = std::move(allocation);
  ++counters.live_allocations;
  return start;
}

void release(void* memory) {
  if (!memory) return;
  require(allocations.erase(memory), cudaErrorInvalidValue, "the address is not that of an allocation");
  --counters.live_allocations;
}

int attribute(cudaDeviceAttr name) {
  switch (name) {
    case cudaDevAttrMaxGridDimX:
      return settings.most_blocks_x;
    case cudaDevAttrMaxGridDimY:
      return settings.most_blocks_y;
    case cudaDevAttrMultiProcessorCount:
      return settings.multiprocessors;
    case cudaDevAttrComputeCapabilityMajor:
      return settings.architecture / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return settings.architecture % 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return settings.shared_bytes;
    case cudaDevAttrMemoryPoolsSupported:
      return settings.memory_pools;
  }
  throw Refusal{cudaErrorInvalidValue, "no such attribute"};
}

bool fits(dim3 size, int64_t x, int64_t y, int64_t z) {
  return size.x && size.y && size.z && size.x <= x && size.y <= y && size.z <= z;
}

uint64_t shape_of(const cudaLaunchConfig_t& config) {
  uint64_t hash = settings.seed;
  for (const size_t part : {size_t{config.gridDim.x}, size_t{config.blockDim.x}, config.dynamicSmemBytes}) {
    hash = (hash ^ hash >> 32 ^ part) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

int64_t planted_time(const cudaLaunchConfig_t& config) {
  return settings.planted_microseconds * (1 + (shape_of(config) >> 60)) +
         (config.dynamicSmemBytes ? settings.handicap_microseconds : 0);
}

// Spoils the byte before each tensor that has room there.
void write_outside(const Pointers& pointers) {
  for (const void* pointer : pointers) {
    char* before = static_cast<char*>(const_cast<void*>(pointer)) - 1;
    if (before + 1 - allocation_of(pointer)->memory.start() >= 4096) *before = 0;
  }
}

}  // namespace

cudaError_t describe_kernel(cudaFuncAttributes* attributes) {
  return runtime_call([&] {
    require(settings.architecture >= settings.built_for, cudaErrorNoKernelImageForDevice, "no kernel image");
    attributes->ptxVersion = settings.architecture;
  });
}

cudaError_t allow_shared_bytes(AnyKernel kernel, int bytes) {
  return runtime_call([&] {
    require(bytes >= 0 && bytes <= settings.shared_bytes, cudaErrorInvalidValue, "the device has less shared memory");
    allowed_shared_bytes[{current_device, kernel}] = bytes;
  });
}

cudaError_t launch(const cudaLaunchConfig_t& config, AnyKernel kernel, const Pointers& pointers,
                   const std::function<void()>& call) {
  return runtime_call([&] {
    const dim3 block = config.blockDim;
    require(fits(config.gridDim, settings.most_blocks_x, settings.most_blocks_y, 65535) &&
                fits(block, 1024, 1024, 64) && block.x * block.y * block.z <= 1024,
            cudaErrorInvalidConfiguration, "the grid or the block is empty or too large");
    const size_t allowed =
        allowed_shared_bytes.try_emplace({current_device, kernel}, kSharedBytesWithoutAsking).first->second;
    require(config.dynamicSmemBytes <= std::min<size_t>(allowed, settings.shared_bytes), cudaErrorInvalidValue,
            "the kernel has not been allowed so much shared memory");
    for (const void* pointer : pointers) {
      const Allocation* allocation = allocation_of(pointer);
      require(allocation && allocation->device == current_device, cudaErrorIllegalAddress,
              "an argument points outside the device's memory");
    }
    use(config.stream);
    const int64_t shape = shape_of(config) >> 1;
    if (config.dynamicSmemBytes > size_t(counters.most_shared_bytes)) {
      counters.most_shared_bytes = config.dynamicSmemBytes, counters.largest_shape = shape;
    }
    running_fault = shape == settings.faulty_shape ? PlantedFault(settings.fault) : PlantedFault::kNone;
    counters.faulty_launches += running_fault != PlantedFault::kNone;
    require(running_fault != PlantedFault::kNoLaunch, cudaErrorLaunchOutOfResources,
            "too many resources requested for launch");
    settings.has_lost_context = running_fault == PlantedFault::kLostContext;
    if (running_fault == PlantedFault::kWriteOutside) write_outside(pointers);
    if (is_captured(config.stream)) graph.nodes.push_back([=] { return launch(config, kernel, pointers, call); });
    ++counters.launches;
    counters.planted_clock += planted_time(config);
    if (settings.counting) {
      start_counting_launch(reinterpret_cast<void*>(kernel), config.gridDim, block, config.dynamicSmemBytes);
    }
    const std::string cause = run_grid(config.gridDim, block, config.dynamicSmemBytes, call);
    require(cause.empty(), cudaErrorLaunchFailure, cause.c_str());
    if (settings.counting) finish_counting_launch();
  });
}

}  // namespace shim

using namespace shim;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t code) { return code == cudaSuccess ? "no error" : last_cause; }

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call([&] { *count = settings.devices; });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call([&] { *device = current_device; });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call([&] {
    require_device(device);
    current_device = device;
    make_context();
  });
}

// A context is its device's ordinal plus one.
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(has_context ? intptr_t{current_device} + 1 : 0);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  has_context = context;
  if (context) current_device = reinterpret_cast<intptr_t>(context) - 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  return runtime_call([&] {
    require_device(device);
    *value = attribute(name);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call([&] {
    require_device(device);
    std::snprintf(properties->name, sizeof properties->name, "host shim of sm_%d", int(settings.architecture));
  });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return runtime_call([&] { *version = settings.driver_version; });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return runtime_call([&] {
    const std::map<std::string, void*> known{
        {"cuCtxGetCurrent", reinterpret_cast<void*>(&cuCtxGetCurrent)},
        {"cuCtxSetCurrent", reinterpret_cast<void*>(&cuCtxSetCurrent)},
        {"cuPointerGetAttributes", reinterpret_cast<void*>(&cuPointerGetAttributes)}};
    *function = known.count(symbol) ? known.at(symbol) : nullptr;
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return runtime_call(
      [&] {
        require_no_capture();
        *memory = allocate(bytes);
      },
      cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* memory) {
  return runtime_call([&] {
    require_no_capture();
    ++counters.synchronizations;
    release(memory);
  });
}

cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t stream) {
  return runtime_call(
      [&] {
        use_pool(stream);
        *memory = allocate(bytes);
      },
      cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return runtime_call([&] {
    use_pool(stream);
    is_captured(stream) ? graph.at_end.push_back([=] { release(memory); }) : release(memory);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values, CUdeviceptr memory) {
  const std::lock_guard lock(device_mutex);
  const Allocation* allocation = allocation_of(reinterpret_cast<const void*>(memory));
  for (unsigned i = 0; i < count; ++i) {
    int& value = *static_cast<int*>(values[i]) = 0;
    if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && allocation) value = CU_MEMORYTYPE_DEVICE;
    if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) value = allocation ? allocation->device : -2;
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return runtime_call([&] {
    use(stream);
    ++counters.copies;
    if (bytes == 0) return;
    require_whole(to, bytes);
    require_whole(from, bytes);
    std::memcpy(to, from, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call([&] {
    use(stream);
    if (bytes == 0) return;
    require(allocation_of(memory), cudaErrorInvalidValue, "the address is not in the device's memory");
    require_whole(memory, bytes);
    std::memset(memory, value, bytes);
    if (is_captured(stream)) graph.nodes.push_back([=] { return cudaMemsetAsync(memory, value, bytes, stream); });
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call([&] {
    ruin_capture_if(is_captured(stream));
    require_no_capture();
    use(stream);
    ++counters.synchronizations;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return runtime_call([&] { made_streams.insert(*stream = new CUstream_st); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call([&] {
    require(made_streams.erase(stream), cudaErrorInvalidResourceHandle, "there is no such stream");
    delete stream;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call(
      [&] { *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone; });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t* captured) {
  if (is_captured(stream)) *captured = reinterpret_cast<cudaGraph_t>(&graph);
  return cudaStreamIsCapturing(stream, status);
}

// It only sets a variable of the thread, so no failure is planted in it.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* argument, void (*destroy)(void*), unsigned, unsigned) {
  return runtime_call([&] { *object = new CUuserObject_st{[=] { destroy(argument); }}; });
}

// As in CUDA, the destructor may not call the runtime.
cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  const std::lock_guard lock(device_mutex);
  const int64_t calls = counters.calls;
  std::unique_ptr<CUuserObject_st>(object)->destroy();
  if (counters.calls != calls) std::abort();
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t owner, cudaUserObject_t object, unsigned, unsigned) {
  return runtime_call([&] {
    require(owner, cudaErrorInvalidValue, "the graph is null");
    graph.at_end.push_back([=] { cudaUserObjectRelease(object, 1); });
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return runtime_call([&] {
    require(event && event->time, cudaErrorInvalidResourceHandle, "the event was never recorded");
    ruin_capture_if(is_captured(stream));
    use(stream);
    ++counters.stream_waits;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return runtime_call([&] {
    *event = new CUevent_st;
    ++counters.live_events;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call([&] {
    require(event, cudaErrorInvalidResourceHandle, "the event is null");
    delete event;
    --counters.live_events;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call([&] {
    require(event, cudaErrorInvalidResourceHandle, "the event is null");
    use(stream);
    using namespace std::chrono;
    event->time = settings.planted_microseconds ? steady_clock::time_point(microseconds(counters.planted_clock))
                                                : steady_clock::now();
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call([&] {
    require(event, cudaErrorInvalidResourceHandle, "the event is null");
    require_no_capture();
    ++counters.synchronizations;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call([&] {
    require(start && end && start->time && end->time, cudaErrorInvalidResourceHandle, "an event was never recorded");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
