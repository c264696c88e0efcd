#include "gpu/cudnn/graph/library.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/error.h"
#include "gpu/cuda/common/runtime.h"
#include "gpu/cudnn/engines.h"

namespace blocksparse::cudnn {
namespace {

constexpr char kSoname[] = "libcudnn.so.9";

struct Suggestion {
  std::mutex mutex;
  std::string path;
};

Suggestion& suggestion() {
  static Suggestion& only = *new Suggestion;
  return only;
}

// The builds for CUDA 12 and 13 share their name, and a process must not hold both.
void* open_library() {
  const char* setting = std::getenv("BLOCKSPARSE_CUDNN_LIBRARY");
  const bool is_set = setting && *setting;
  void* library = is_set ? dlopen(setting, RTLD_NOW) : dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD);
  const std::lock_guard<std::mutex> lock(suggestion().mutex);
  if (!library && !is_set && !suggestion().path.empty()) library = dlopen(suggestion().path.c_str(), RTLD_NOW);
  if (!library && !is_set) library = dlopen(kSoname, RTLD_NOW);
  if (!library) fail(BS_UNAVAILABLE, "cuDNN 9 did not load (", dlerror(), "); install 'tensorflow[and-cuda]'");
  return library;
}

// By dlsym on our own handle, since TensorFlow exports stubs under the same names.
struct Library {
  void* find(const char* name) const {
    void* function = dlsym(opened, name);
    if (!function) fail(BS_UNAVAILABLE, "the cuDNN library lacks ", name, "; it must be cuDNN 9");
    return function;
  }

  void* const opened = open_library();
#define BS_FUNCTION(name) const decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
  BS_FUNCTION(cudnnGetVersion);
  BS_FUNCTION(cudnnGetErrorString);
  BS_FUNCTION(cudnnGetLastErrorString);
  BS_FUNCTION(cudnnCreate);
  BS_FUNCTION(cudnnSetStream);
  BS_FUNCTION(cudnnBackendCreateDescriptor);
  BS_FUNCTION(cudnnBackendDestroyDescriptor);
  BS_FUNCTION(cudnnBackendSetAttribute);
  BS_FUNCTION(cudnnBackendGetAttribute);
  BS_FUNCTION(cudnnBackendFinalize);
  BS_FUNCTION(cudnnBackendExecute);
#undef BS_FUNCTION
};

const Library& library() {
  static const Library only;
  return only;
}

void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[256] = "";
  library().cudnnGetLastErrorString(detail, sizeof detail);
  const bool is_memory = status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
                         status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  fail(is_memory ? BS_OUT_OF_MEMORY : BS_UNAVAILABLE, function, " gave ", library().cudnnGetErrorString(status), " ",
       detail);
}

#define BS_CUDNN(function, ...) check(library().function(__VA_ARGS__), #function)

}  // namespace

void suggest_library(const char* path) {
  const std::lock_guard<std::mutex> lock(suggestion().mutex);
  suggestion().path = path;
}

int64_t library_version() { return library().cudnnGetVersion(); }

void start_on_current_device() {
  with_handle([](cudnnHandle_t) {});
}

void with_handle(const std::function<void(cudnnHandle_t)>& body) {
  struct LockedHandle {
    std::mutex mutex;
    cudnnHandle_t handle = nullptr;
  };
  static std::mutex& handles_mutex = *new std::mutex;
  static std::map<int32_t, LockedHandle>& handles =
      *new std::map<int32_t, LockedHandle>;  // kept to the end, as cuDNN may unload first
  std::unique_lock<std::mutex> lock(handles_mutex);
  LockedHandle& own = handles[cuda::current_device()];
  lock.unlock();

  const std::lock_guard<std::mutex> exclusive(own.mutex);
  if (!own.handle) {
    cudnnHandle_t made;
    const cudnnStatus_t status = library().cudnnCreate(&made);
    // A full GPU can show as a plain internal error here, which must not be remembered as the lack of cuDNN.
    check(status == CUDNN_STATUS_INTERNAL_ERROR ? CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED : status,
          "cudnnCreate");
    own.handle = made;
  }
  body(own.handle);
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t raw;
  BS_CUDNN(cudnnBackendCreateDescriptor, type, &raw);
  raw_.reset(raw, library().cudnnBackendDestroyDescriptor);
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                            const void* values) {
  BS_CUDNN(cudnnBackendSetAttribute, raw_.get(), name, type, count, values);
  return *this;
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const Descriptor& part) {
  parts_.push_back(part);
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.raw_.get());
}

Descriptor& Descriptor::finalize() {
  BS_CUDNN(cudnnBackendFinalize, raw_.get());
  return *this;
}

int64_t Descriptor::get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room,
                        void* values) const {
  int64_t count = 0;
  BS_CUDNN(cudnnBackendGetAttribute, raw_.get(), name, type, room, &count, values);
  return count;
}

std::vector<Descriptor> Descriptor::get(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                        int64_t room) const {
  std::vector<Descriptor> found;
  std::vector<void*> raw;
  for (int64_t index = 0; index < room; ++index) {
    found.emplace_back(type).parts_.push_back(*this);
    raw.push_back(found.back().raw_.get());
  }
  const int64_t count = room > 0 ? get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, raw.data()) : 0;
  found.erase(found.begin() + std::min(count, room), found.end());
  return found;
}

void Descriptor::execute(void* stream, const Descriptor& variant_pack) const {
  with_handle([&](cudnnHandle_t handle) {
    BS_CUDNN(cudnnSetStream, handle, static_cast<cudaStream_t>(stream));
    BS_CUDNN(cudnnBackendExecute, handle, raw_.get(), variant_pack.raw_.get());
  });
}

}  // namespace blocksparse::cudnn
