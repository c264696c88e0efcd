#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {
namespace {

__global__ void pause_kernel(int32_t microseconds) {
  for (; microseconds > 0; --microseconds) __nanosleep(1000);
}

cudaStream_t typed(void* stream) { return static_cast<cudaStream_t>(stream); }

int attribute(cudaDeviceAttr name) {
  int value;
  BS_CHECKED(cudaDeviceGetAttribute(&value, name, current_device()));
  return value;
}

__global__ void probe_kernel() {}

// Of the code that the current device would run.
int32_t compiled_architecture() {
  cudaFuncAttributes attributes;
  BS_CHECKED(cudaFuncGetAttributes(&attributes, probe_kernel));
  return attributes.ptxVersion;
}

}  // namespace

const char* architectures() { return BS_CUDA_ARCHITECTURES; }

int32_t device_count() {
  int count;
  BS_CHECKED(cudaGetDeviceCount(&count));
  return count;
}

int32_t current_device() {
  int device;
  BS_CHECKED(cudaGetDevice(&device));
  return device;
}

void set_device(int32_t device) { BS_CHECKED(cudaSetDevice(device)); }

DeviceFacts device_facts() {
  return {{compiled_architecture(), attribute(cudaDevAttrMultiProcessorCount),
           attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)},
          {attribute(cudaDevAttrMaxGridDimX), attribute(cudaDevAttrMaxGridDimY)}};
}

std::string device_identity() {
  cudaDeviceProp properties;
  int driver;
  BS_CHECKED(cudaGetDeviceProperties(&properties, current_device()));
  BS_CHECKED(cudaDriverGetVersion(&driver));
  return join(properties.name, ", driver for CUDA ", driver);
}

int32_t device_of(const void* memory) {
  cudaPointerAttributes attributes;
  BS_CHECKED(cudaPointerGetAttributes(&attributes, memory));
  require(attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged, "address ", memory,
          " is not in the memory of a GPU");
  return attributes.device;
}

void* allocate(size_t bytes) {
  void* memory;
  BS_CHECKED(cudaMalloc(&memory, bytes));
  return memory;
}

void release(void* memory) { BS_CHECKED(cudaFree(memory)); }

void* allocate_on(void* stream, size_t bytes) {
  if (!attribute(cudaDevAttrMemoryPoolsSupported)) return allocate(bytes);
  void* memory;
  BS_CHECKED(cudaMallocAsync(&memory, bytes, typed(stream)));
  return memory;
}

void release_on(void* stream, void* memory) {
  if (!attribute(cudaDevAttrMemoryPoolsSupported)) return release(memory);
  BS_CHECKED(cudaFreeAsync(memory, typed(stream)));
}

void copy_on(void* stream, void* to, const void* from, size_t bytes) {
  BS_CHECKED(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, typed(stream)));
}

void zero_on(void* stream, void* memory, size_t bytes) { BS_CHECKED(cudaMemsetAsync(memory, 0, bytes, typed(stream))); }

void pause_on(void* stream, int32_t microseconds) { launch({stream, {1, 1}}, pause_kernel, 1, 1, 1, 0, microseconds); }

void synchronize(void* stream) { BS_CHECKED(cudaStreamSynchronize(typed(stream))); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  BS_CHECKED(cudaStreamIsCapturing(typed(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

float milliseconds_of(void* stream, const std::function<void()>& work) {
  struct Event {
    Event() { BS_CHECKED(cudaEventCreate(&handle)); }
    ~Event() {
      guarded([&] { BS_CHECKED(cudaEventDestroy(handle)); });
    }
    cudaEvent_t handle;
  } start, end;
  BS_CHECKED(cudaEventRecord(start.handle, typed(stream)));
  work();
  BS_CHECKED(cudaEventRecord(end.handle, typed(stream)));
  BS_CHECKED(cudaEventSynchronize(end.handle));
  float milliseconds;
  BS_CHECKED(cudaEventElapsedTime(&milliseconds, start.handle, end.handle));
  return milliseconds;
}

}  // namespace blocksparse::cuda
