// The C API's CUDA calls.
#include "cuda/schedule.h"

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

// Null for an empty batch.
std::shared_ptr<const Schedule> schedule_for(const bs_plan* plan, const bs_call* call, const bs_cuda_context& context) {
  require(plan && call, "plan or call is null");
  plan->check(*call);
  return call->batch == 0 ? nullptr : Schedule::of(*plan, *call, context);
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
    require(bytes, "bytes is null");
    const auto schedule = schedule_for(plan, call, *context);
    *bytes = schedule ? schedule->scratch_bytes() : 0;
  });
}

bs_status bs_cuda_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors,
                      const bs_cuda_context* context) {
  return on_device(context, [&] {
    require(tensors, "tensors is null");
    const auto schedule = schedule_for(plan, call, *context);
    plan->check(*call, *tensors, schedule ? schedule->scratch_bytes() : 0);
    if (schedule) {
      schedule->run(*tensors, call->activation == BS_RELU, context->stream);
    } else if (call->pass == BS_UPDAT) {
      zero_on(context->stream, tensors->result, plan->weight_count() * element_bytes(call->dtype));
    }
  });
}

bs_status bs_cuda_explain(const bs_plan* plan, const bs_call* call, const bs_cuda_device* device, int32_t allow_tf32,
                          bs_cuda_choice* answer) {
  return guarded([&] {
    require(plan && call && device && answer, "plan, call, device or choice is null");
    plan->check(*call);
    require_range("batch", call->batch, 1, INT64_MAX);
    require_range("multiprocessors", device->multiprocessors, 1, 4096);
    require_range("shared_bytes", device->shared_bytes, 64 << 10, 16 << 20);
    const Choice choice(*plan, *call, *device, allow_tf32, forced_kernel());
    thread_local std::string line;
    line = choice.explain();
    *answer = {choice.kernel->name, line.c_str(), choice.flops, choice.bytes};
  });
}

const char* bs_cuda_kernels() { return kernel_names().c_str(); }

bs_status bs_cuda_force_kernel(const char* name) {
  return guarded([&] { force_kernel(name); });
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
