// The three passes on the CPU, with TensorFlow's threads and TensorFlow's memory.

#include <algorithm>

#include "blocksparse.h"
#include "errors.h"
#include "pass_kernel.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace blocksparse {
namespace {

bs_threads IntraOpThreads(tensorflow::OpKernelContext* context) {
  const auto* threads = context->device()->tensorflow_cpu_worker_threads();
  const auto submit = [](void* pool, void (*task)(void*), void* argument) {
    static_cast<tensorflow::thread::ThreadPool*>(pool)->Schedule([task, argument] { task(argument); });
  };
  // tf.data lowers the limit on the threads that run its functions, and 0 there means none besides the caller.
  const int count = std::max(1, std::min(threads->num_threads, tensorflow::GetPerThreadMaxParallelism()));
  return {count, threads->workers, submit};
}

template <bs_pass kPass>
class CpuKernel final : public PassKernel {
 public:
  explicit CpuKernel(tensorflow::OpKernelConstruction* context) : PassKernel(context, kPass) {}

 private:
  absl::Status Launch(tensorflow::OpKernelContext* context, const bs_plan* plan, const bs_call& call,
                      bs_tensors tensors) const override {
    const bs_threads threads = IntraOpThreads(context);
    BS_RETURN_IF_ERROR(FromCore(bs_cpu_scratch_bytes(plan, &call, threads.count, &tensors.scratch_bytes)));
    BS_DEFINE_OR_RETURN(scratch, AllocateScratch(context, tensors.scratch_bytes));
    tensors.scratch = scratch.data();
    return FromCore(bs_cpu_run(plan, &call, &tensors, &threads));
  }
};

}  // namespace

REGISTER_KERNEL_BUILDER(Name("BlocksparseFprop").Device(tensorflow::DEVICE_CPU), CpuKernel<BS_FPROP>);
REGISTER_KERNEL_BUILDER(Name("BlocksparseBprop").Device(tensorflow::DEVICE_CPU), CpuKernel<BS_BPROP>);
REGISTER_KERNEL_BUILDER(Name("BlocksparseUpdat").Device(tensorflow::DEVICE_CPU), CpuKernel<BS_UPDAT>);

}  // namespace blocksparse
