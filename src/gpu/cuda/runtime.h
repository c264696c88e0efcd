// What the rest of the core needs of the CUDA runtime. runtime.cu has it; absent.cc stands in for it, and for the
// kernels, in a build without nvcc.
#pragma once

#include <functional>

#include "blocksparse_cuda.h"
#include "gpu/cuda/launch.h"

namespace blocksparse::cuda {

const char* architectures();
int32_t device_count();
int32_t current_device();
void set_device(int32_t device);

// Of the current device.
struct DeviceFacts {
  bs_cuda_device description;
  int32_t most_blocks[2];
};
DeviceFacts device_facts();
int32_t device_of(const void* memory);

void* allocate(size_t bytes);
void release(void* memory);
void* allocate_on(void* stream, size_t bytes);
void release_on(void* stream, void* memory);
void copy_on(void* stream, void* to, const void* from, size_t bytes);
void zero_on(void* stream, void* memory, size_t bytes);
void synchronize(void* stream);
// Waits for what `work` queues on the stream.
float milliseconds_of(void* stream, const std::function<void()>& work);

}  // namespace blocksparse::cuda
