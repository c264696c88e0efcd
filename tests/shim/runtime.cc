// The runtime's calls. Each does its work at once.
#include <cuda.h>
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "shim/counting.h"
#include "shim/device.h"
#include "shim/mapping.h"

struct CUevent_st {
  std::optional<std::chrono::steady_clock::time_point> time;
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

// The driver keeps a thread's context. Without one, the runtime falls back on the last device that it was told of.
thread_local int current_device = 0;
thread_local bool has_context = false;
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

void require_no_capture() {
  require(!settings.capturing, cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
}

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

int64_t planted_time(const cudaLaunchConfig_t& config) {
  uint64_t hash = settings.seed;
  for (const size_t part : {size_t{config.gridDim.x}, size_t{config.blockDim.x}, config.dynamicSmemBytes}) {
    hash = (hash ^ hash >> 32 ^ part) * 0x9e3779b97f4a7c15;
  }
  return settings.planted_microseconds * (1 + (hash >> 60)) +
         (config.dynamicSmemBytes ? settings.handicap_microseconds : 0);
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
    release(memory);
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
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call([&] {
    require_no_capture();
    use(stream);
    ++counters.synchronizations;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return runtime_call(
      [&] { *status = settings.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return runtime_call([&] {
    require(event && event->time, cudaErrorInvalidResourceHandle, "the event was never recorded");
    require_no_capture();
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
                                                : steady_clock::now() + milliseconds(settings.added_milliseconds);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call([&] {
    require(event, cudaErrorInvalidResourceHandle, "the event is null");
    ++counters.synchronizations;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call([&] {
    require(start && end && start->time && end->time, cudaErrorInvalidResourceHandle, "an event was never recorded");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
