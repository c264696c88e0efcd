// The three passes on a GPU, on TensorFlow's stream and in TensorFlow's memory.
//
// The core has a CUDA runtime of its own, which works in whichever context is current. TensorFlow makes the device's
// primary context current around every Compute, so the two agree on the device, virtual ones included.

#include <algorithm>

#include "blocksparse_cuda.h"
#include "errors.h"
#include "gpu_reports.h"
#include "pass_kernel.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/util/determinism.h"
#include "xla/stream_executor/stream.h"

namespace blocksparse {
namespace {

using tensorflow::Allocator;

void Release(void* pool, void* memory) { static_cast<Allocator*>(pool)->DeallocateRaw(memory); }

// The device's own allocator lives as long as the process, where the context's may be a wrapper for one step. It
// reuses memory in the order of the compute stream, so a table may be released under a queued kernel.
bs_allocator TableAllocator(tensorflow::OpKernelContext* context) {
  const auto allocate = [](void* pool, size_t bytes) {
    return static_cast<Allocator*>(pool)->AllocateRaw(Allocator::kAllocatorAlignment, std::max<size_t>(bytes, 1));
  };
  return {context->device()->GetAllocator({}), allocate, Release};
}

// Gives up at once. A retry would wait ten seconds for other ops to free memory, and then log the whole heap.
bs_allocator ScratchAllocator(tensorflow::OpKernelContext* context) {
  const auto allocate = [](void* pool, size_t bytes) {
    tensorflow::AllocationAttributes attributes;
    attributes.retry_on_failure = false;
    return static_cast<Allocator*>(pool)->AllocateRaw(Allocator::kAllocatorAlignment, bytes, attributes);
  };
  return {context->get_allocator({}), allocate, Release};
}

absl::StatusOr<bs_cuda_context> CudaContext(tensorflow::OpKernelContext* context, const CudnnOptions& cudnn) {
  const tensorflow::DeviceContext* device = context->op_device_context();
  void* stream = device && device->stream() ? device->stream()->platform_specific_handle().stream : nullptr;
  if (!stream) return absl::FailedPreconditionError("blocksparse needs a CUDA stream, and this GPU device has none");
  return bs_cuda_context{stream,
                         TableAllocator(context),
                         BS_CURRENT_DEVICE,
                         tensorflow::tensor_float_32_execution_enabled(),
                         ScratchAllocator(context),
                         cudnn.workspace_byte_limit,
                         cudnn.prefer,
                         tensorflow::OpDeterminismRequired()};
}

template <bs_pass kPass>
class GpuKernel final : public PassKernel {
 public:
  explicit GpuKernel(tensorflow::OpKernelConstruction* context) : PassKernel(context, kPass) {}

 private:
  absl::Status Launch(tensorflow::OpKernelContext* context, const bs_plan* plan, const bs_call& call,
                      bs_tensors tensors) const override {
    BS_DEFINE_OR_RETURN(cuda, CudaContext(context, cudnn_options()));
    if (has_routes()) {
      const bs_status status = bs_cuda_run(plan, &call, &tensors, &cuda);
      LogFallback();
      if (status != BS_OUT_OF_MEMORY) return WithRemedy(status);
      cuda.workspace_byte_limit = 0;  // our kernels' scratch is the last resort, and so worth waiting for
    }
    BS_RETURN_IF_ERROR(WithRemedy(bs_cuda_scratch_bytes(plan, &call, &cuda, &tensors.scratch_bytes)));
    // Freed while the kernels are still queued, which is safe in the order of the stream.
    BS_DEFINE_OR_RETURN(scratch, AllocateScratch(context, tensors.scratch_bytes));
    tensors.scratch = scratch.data();
    return WithRemedy(bs_cuda_run(plan, &call, &tensors, &cuda));
  }
};

template <bs_pass kPass>
void Register(const char* op) {
  tensorflow::KernelDefBuilder definition(op);
  definition.Device(tensorflow::DEVICE_GPU);
  if (kPass == BS_BPROP) definition.HostMemory("image_size");
  const auto create = [](tensorflow::OpKernelConstruction* context) -> tensorflow::OpKernel* {
    return new GpuKernel<kPass>(context);
  };
  tensorflow::kernel_factory::OpKernelRegistrar(definition.Build(), "GpuKernel", +create);
}

// Without CUDA code there must be no GPU kernel, so that TensorFlow places the ops on the CPU. The question touches
// no driver.
[[maybe_unused]] const bool kRegistered = [] {
  if (!*bs_cuda_architectures()) return false;
  Register<BS_FPROP>("BlocksparseFprop");
  Register<BS_BPROP>("BlocksparseBprop");
  Register<BS_UPDAT>("BlocksparseUpdat");
  return true;
}();

}  // namespace
}  // namespace blocksparse
