// The C API's CUDA calls.
#include "gpu/cuda/common/memory.h"
#include "gpu/dispatch.h"

using namespace blocksparse;
using namespace blocksparse::cuda;

namespace {

// Runs the body on the context's device.
template <typename Body>
bs_status on_device(const bs_cuda_context* context, Body body) {
  return guarded([&] {
    require(context, "context is null");
    const DeviceScope scope(context->device);
    body();
  });
}

}  // namespace

const char* bs_cuda_architectures() { return architectures(); }

bs_status bs_cuda_device_count(int32_t* count) {
  return guarded([&] {
    require(count, "count is null");
    *count = device_count();
  });
}

bs_status bs_cuda_describe_device(int32_t device, bs_cuda_device* description) {
  return guarded([&] {
    require(description, "description is null");
    const DeviceScope scope(device);
    *description = device_facts().description;
  });
}

bs_status bs_cuda_scratch_bytes(const bs_plan* plan, const bs_call* call, const bs_cuda_context* context,
                                size_t* bytes) {
  return on_device(context, [&] {
    require(plan && call && bytes, "plan, call or bytes is null");
    plan->check(problem_of(*call));
    *bytes = gpu::scratch_bytes(*plan, problem_of(*call), *context);
  });
}

bs_status bs_cuda_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors,
                      const bs_cuda_context* context) {
  return on_device(context, [&] {
    require(tensors, "tensors is null");
    require(plan && call, "plan or call is null");
    plan->check(problem_of(*call));
    plan->check(problem_of(*call), tensors_of(*call, *tensors), 0);
    gpu::run(*plan, problem_of(*call), tensors_of(*call, *tensors), *context);
  });
}

bs_status bs_cuda_explain(const bs_plan* plan, const bs_call* call, const bs_cuda_device* device, int32_t allow_tf32,
                          bs_cuda_choice* answer) {
  return guarded([&] {
    require(plan && call && device && answer, "plan, call, device or choice is null");
    *answer = gpu::explain(*plan, problem_of(*call), *device, allow_tf32);
  });
}

const char* bs_cuda_kernels() { return gpu::kernel_names().c_str(); }

bs_status bs_cuda_force_kernel(const char* name) {
  return guarded([&] { gpu::force_kernel(name); });
}

bs_status bs_cuda_allocate(const bs_cuda_context* context, size_t bytes, void** memory) {
  return on_device(context, [&] {
    require(memory, "memory is null");
    *memory = bytes ? allocate_on(context->stream, bytes) : nullptr;
  });
}

bs_status bs_cuda_free(const bs_cuda_context* context, void* memory) {
  return on_device(context, [&] {
    if (memory) release_on(context->stream, memory);
  });
}

bs_status bs_cuda_copy(const bs_cuda_context* context, void* to, const void* from, size_t bytes) {
  return on_device(context, [&] {
    if (bytes) copy_on(context->stream, to, from, bytes);
    synchronize(context->stream);
  });
}

bs_status bs_cuda_synchronize(const bs_cuda_context* context) {
  return on_device(context, [&] { synchronize(context->stream); });
}

bs_status bs_cuda_device_of(const void* memory, int32_t* device) {
  return guarded([&] {
    require(device, "device is null");
    *device = device_of(memory);
  });
}
