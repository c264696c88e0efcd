// What the rest of the core needs of the CUDA runtime. runtime.cu has it; absent.cc stands in for it in a build
// without nvcc, as each folder's absent.cc does for that folder's kernels.
#pragma once

#include <functional>
#include <string>

#include "blocksparse_cuda.h"

namespace blocksparse::cuda {

// Where kernels go.
struct Queue {
  void* stream;
  int32_t most_blocks[2];  // along x and y
};

// For the stand-ins, and defined only with them. Throws BS_UNAVAILABLE.
[[noreturn]] void absent();

const char* architectures();
int32_t device_count();
int32_t current_device();
void set_device(int32_t device);  // which gives it a context, if it has none
void* current_context();          // null for none
void set_context(void* context);

// Of the current device.
struct DeviceFacts {
  Queue queue(void* stream) const { return {stream, {most_blocks[0], most_blocks[1]}}; }

  bs_cuda_device description;
  int32_t most_blocks[2];
};
DeviceFacts device_facts();
int32_t compute_capability();   // 86 for sm_86, whatever this build was compiled for
std::string device_identity();  // its model and its driver
int32_t device_of(const void* memory);

// While any stream is being captured, CUDA forbids calls such as cudaFree, and they ruin the capture. Within this scope
// the thread may make them, for work that is no part of the graph.
class OutsideCapture {
 public:
  OutsideCapture();
  OutsideCapture(const OutsideCapture&) = delete;
  ~OutsideCapture();

 private:
  int previous_mode_;
};

// These two disturb no capture.
void* allocate(size_t bytes);
void release(void* memory);
void* allocate_on(void* stream, size_t bytes);
void release_on(void* stream, void* memory);
void copy_on(void* stream, void* to, const void* from, size_t bytes);
// Complete on return. It disturbs no capture, not even that of the stream.
void upload(void* stream, void* to, const void* from, size_t bytes);
void fill_on(void* stream, void* memory, unsigned char byte, size_t bytes);
void pause_on(void* stream, int32_t microseconds);
void synchronize(void* stream);
// Has the work that is queued on `later` from now on wait for what is queued on `earlier` so far. The host does not
// wait.
void order(void* earlier, void* later);
// Whether the stream's work goes into a CUDA graph instead of running.
bool is_capturing(void* stream);
// Once the graph that the stream is being captured into and all its instances are gone. `call` must not call CUDA.
void call_when_graph_ends(void* stream, void (*call)(void*), void* argument);
// Waits for what `work` queues on the stream.
float milliseconds_of(void* stream, const std::function<void()>& work);

}  // namespace blocksparse::cuda
