// Sends a checked call to cuDNN or to one of our kernels. Whatever takes a context runs on the context's device.
#pragma once

#include <string>

#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

// What the call needs on the preferred cuDNN plans, or else on our kernels.
size_t scratch_bytes(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context);
// Queues the call on the context's stream. Scratch comes from the context's allocator unless `tensors` has it.
void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors, const bs_cuda_context& context);
// The kernel that the call gets on a device that the caller describes. The strings last until the thread's next call.
bs_cuda_choice explain(const bs_plan& plan, const Problem& problem, const bs_cuda_device& device, bool allow_tf32);

// ---- Our own kernels ----

const std::string& kernel_names();  // separated by spaces
bool is_kernel_forced();
void force_kernel(const char* name);  // null restores the default

// Throws unless a choice can be made for a call on a device that the caller has described.
void check_description(const Problem& problem, const bs_cuda_device& device);
// Of the schedule that a deterministic context gets. Needs no device.
size_t untimed_scratch_bytes(const cuda::Request& request);
// For the current device and a batch that is not empty. Cached on the plan.
std::shared_ptr<const cuda::Schedule> schedule(const bs_plan& plan, const Problem& problem,
                                               const bs_cuda_context& context);

}  // namespace blocksparse::gpu
