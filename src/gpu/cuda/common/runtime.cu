#include <optional>

#include "gpu/cuda/common/driver.cuh"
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

// It may be destroyed while a stream still waits for it.
struct Event {
  explicit Event(unsigned flags) { BS_CHECKED(cudaEventCreateWithFlags(&handle, flags)); }
  ~Event() {
    guarded([&] { BS_CHECKED(cudaEventDestroy(handle)); });
  }
  cudaEvent_t handle;
};

struct Stream {
  Stream() { BS_CHECKED(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  ~Stream() {
    guarded([&] { BS_CHECKED(cudaStreamDestroy(handle)); });
  }
  cudaStream_t handle;
};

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

void* current_context() {
  CUcontext context;
  BS_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

void set_context(void* context) { BS_DRIVER(cuCtxSetCurrent, static_cast<CUcontext>(context)); }

int32_t compute_capability() {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
}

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

// Asks the driver, since the runtime may first make a context on the current device, which need not be the memory's.
int32_t device_of(const void* memory) {
  device_count();  // starts the driver
  unsigned type = 0, is_managed = 0;
  int device = -1;
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* values[] = {&type, &is_managed, &device};
  BS_DRIVER(cuPointerGetAttributes, 3, names, values, reinterpret_cast<CUdeviceptr>(memory));
  require(type == CU_MEMORYTYPE_DEVICE || is_managed, "address ", memory, " is not in the memory of a GPU");
  return device;
}

OutsideCapture::OutsideCapture() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  BS_CHECKED(cudaThreadExchangeStreamCaptureMode(&mode));
  previous_mode_ = mode;
}

OutsideCapture::~OutsideCapture() {
  auto mode = static_cast<cudaStreamCaptureMode>(previous_mode_);
  guarded([&] { BS_CHECKED(cudaThreadExchangeStreamCaptureMode(&mode)); });
}

void* allocate(size_t bytes) {
  const OutsideCapture scope;
  void* memory;
  BS_CHECKED(cudaMalloc(&memory, bytes));
  return memory;
}

void release(void* memory) {
  const OutsideCapture scope;
  BS_CHECKED(cudaFree(memory));
}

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

void upload(void* stream, void* to, const void* from, size_t bytes) {
  const OutsideCapture scope;
  std::optional<Stream> beside;
  if (is_capturing(stream)) stream = beside.emplace().handle;
  copy_on(stream, to, from, bytes);
  synchronize(stream);
}

void fill_on(void* stream, void* memory, unsigned char byte, size_t bytes) {
  BS_CHECKED(cudaMemsetAsync(memory, byte, bytes, typed(stream)));
}

void pause_on(void* stream, int32_t microseconds) { launch({stream, {1, 1}}, pause_kernel, 1, 1, 1, 0, microseconds); }

void synchronize(void* stream) { BS_CHECKED(cudaStreamSynchronize(typed(stream))); }

void order(void* earlier, void* later) {
  const Event done(cudaEventDisableTiming);
  BS_CHECKED(cudaEventRecord(done.handle, typed(earlier)));
  BS_CHECKED(cudaStreamWaitEvent(typed(later), done.handle, 0));
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  BS_CHECKED(cudaStreamIsCapturing(typed(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void call_when_graph_ends(void* stream, void (*call)(void*), void* argument) {
  cudaUserObject_t object;
  BS_CHECKED(cudaUserObjectCreate(&object, argument, call, 1, cudaUserObjectNoDestructorSync));
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  try {
    BS_CHECKED(cudaStreamGetCaptureInfo(typed(stream), &status, nullptr, &graph));
    BS_CHECKED(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  } catch (const Error&) {
    static_cast<void>(cudaUserObjectRelease(object, 1));
    throw;
  }
}

float milliseconds_of(void* stream, const std::function<void()>& work) {
  const Event start(cudaEventDefault), end(cudaEventDefault);
  BS_CHECKED(cudaEventRecord(start.handle, typed(stream)));
  work();
  BS_CHECKED(cudaEventRecord(end.handle, typed(stream)));
  BS_CHECKED(cudaEventSynchronize(end.handle));
  float milliseconds;
  BS_CHECKED(cudaEventElapsedTime(&milliseconds, start.handle, end.handle));
  return milliseconds;
}

}  // namespace blocksparse::cuda
