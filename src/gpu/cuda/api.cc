// The C API's CUDA calls.
#include "gpu/cuda/schedule.h"
#include "gpu/cudnn/routes.h"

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

void run_own_kernels(const bs_plan& plan, const Problem& call, Tensors tensors, const bs_cuda_context& context) {
  const auto schedule = Schedule::of(plan, call, context);
  Scratch scratch;
  // A routed call's scratch was sized for cuDNN.
  const bool is_short = !tensors.scratch || (plan.routes && tensors.scratch_bytes < schedule->scratch_bytes());
  if (is_short && schedule->scratch_bytes() > 0) {
    tensors.scratch_bytes = schedule->scratch_bytes();
    scratch = try_scratch(context, tensors.scratch_bytes);
    if (!scratch) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", tensors.scratch_bytes, " bytes of scratch");
    tensors.scratch = scratch.get();
  }
  plan.check(call, tensors, schedule->scratch_bytes());
  schedule->run(tensors, context.stream);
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
    *bytes = cudnn::scratch_bytes(*plan, problem_of(*call), *context);
    if (*bytes == 0 && call->batch > 0) *bytes = Schedule::of(*plan, problem_of(*call), *context)->scratch_bytes();
  });
}

bs_status bs_cuda_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors,
                      const bs_cuda_context* context) {
  return on_device(context, [&] {
    require(tensors, "tensors is null");
    require(plan && call, "plan or call is null");
    plan->check(problem_of(*call));
    plan->check(problem_of(*call), tensors_of(*call, *tensors), 0);
    if (cudnn::try_routes(*plan, problem_of(*call), tensors_of(*call, *tensors), *context)) return;
    if (call->batch > 0) return run_own_kernels(*plan, problem_of(*call), tensors_of(*call, *tensors), *context);
    if (call->pass != BS_UPDAT) return;
    zero_on(context->stream, tensors->result, plan->weight_count() * element_bytes(call->dtype));
  });
}

bs_status bs_cuda_explain(const bs_plan* plan, const bs_call* call, const bs_cuda_device* device, int32_t allow_tf32,
                          bs_cuda_choice* answer) {
  return guarded([&] {
    require(plan && call && device && answer, "plan, call, device or choice is null");
    check_description(*plan, problem_of(*call), *device);
    const Choice choice(*plan, problem_of(*call), *device, allow_tf32, forced_kernel());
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
