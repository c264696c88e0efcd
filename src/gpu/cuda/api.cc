// A GPU as a back end of the core, and the C API's calls that concern it alone.
#include <cstdio>
#include <utility>

#include "core/backend.h"
#include "core/call.h"
#include "gpu/cuda/common/folding.h"
#include "gpu/cuda/common/graphs.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/dispatch.h"
#include "gpu/journal.h"
#include "gpu/own_kernels.h"
#include "gpu/tuner.h"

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

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const bs_call& call) : call_(call), scope_(call.cuda.device) {}

  size_t scratch_bytes(const bs_plan& plan, const Problem& problem) const override {
    return gpu::scratch_bytes(plan, problem, call_.cuda);
  }

  void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors) const override {
    release_what_graphs_left();
    gpu::journal().trials.clear();
    try {
      run_in_the_memory_at_hand(plan, problem, tensors);
    } catch (...) {
      pass_on_warnings();
      throw;
    }
    pass_on_warnings();
  }

  void fold(const Folding& job) const override { fold_vectors(queue(), job); }
  void round(const Rounding& job) const override { round_filter(queue(), job); }

  Memory scratch(size_t bytes) const override {
    const Memory memory = try_scratch(waiting_context(), bytes);
    if (!memory) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes, " bytes of scratch");
    return memory;
  }

  Memory keep(size_t bytes, const Fill& fill) const override {
    if (is_capturing(call_.cuda.stream)) return nullptr;  // a graph may neither allocate nor wait
    const Memory memory = try_allocate(call_.cuda.tables, bytes);
    if (!memory) return nullptr;
    fill(memory.get());
    synchronize(call_.cuda.stream);
    return memory;
  }

  void hold(const Memory& memory) const override { keep_for_graph(call_.cuda.stream, memory); }

  Cache::Key place() const override { return place_of_tables(call_.cuda); }

 private:
  Queue queue() const { return device_facts().queue(call_.cuda.stream); }

  bs_cuda_context waiting_context() const {
    bs_cuda_context context = call_.cuda;
    if (call_.allocator.allocate) context.scratch = call_.allocator;
    return context;
  }

  // Only the scratch of our untimed kernels is worth waiting for, since they are the last resort.
  void run_in_the_memory_at_hand(const bs_plan& plan, const Problem& problem, const Tensors& tensors) const {
    try {
      return gpu::run(plan, problem, tensors, call_.cuda);
    } catch (const Error& error) {
      if (error.status != BS_OUT_OF_MEMORY || !call_.allocator.allocate) throw;
    }
    bs_cuda_context last_resort = waiting_context();
    last_resort.workspace_byte_limit = 0, last_resort.deterministic = true;
    gpu::run(plan, problem, tensors, last_resort);
  }

  void pass_on_warnings() const {
    for (const auto& [kind, text] : std::exchange(gpu::journal().warnings, {})) {
      call_.warn ? call_.warn(kind, text.c_str()) : void(std::fprintf(stderr, "%s\n", text.c_str()));
    }
  }

  const bs_call& call_;
  const DeviceScope scope_;
};

}  // namespace

std::unique_ptr<Backend> blocksparse::make_cuda_backend(const bs_call& call) {
  return std::make_unique<CudaBackend>(call);
}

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

bs_status bs_cuda_explain(const bs_convolution* convolution, const bs_call* call, const bs_cuda_device* device,
                          bs_cuda_choice* choice) {
  return guarded([&] {
    require(device && choice, "device or choice is null");
    const CheckedCall checked(convolution, call);
    *choice = gpu::explain(*checked.plan, checked.problem, *device, checked.call.cuda.allow_tf32);
  });
}

const char* bs_cuda_kernels() { return gpu::kernel_names().c_str(); }

const char* bs_cuda_last_choice() { return gpu::journal().choice.c_str(); }

const char* bs_cuda_last_trials() { return gpu::journal().trials.c_str(); }

void bs_cuda_skip_checks(int32_t is_skipping) { gpu::skip_checks(is_skipping); }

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
  return on_device(context, [&] {
    synchronize(context->stream);
    release_what_graphs_left();
  });
}

bs_status bs_cuda_order(const bs_cuda_context* context, void* earlier_stream, void* later_stream) {
  return on_device(context, [&] {
    if (!is_capturing(context->stream)) order(earlier_stream, later_stream);
  });
}

bs_status bs_cuda_device_of(const void* memory, int32_t* device) {
  return guarded([&] {
    require(device, "device is null");
    *device = device_of(memory);
  });
}
