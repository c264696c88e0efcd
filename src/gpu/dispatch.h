// Sends a checked call to what the tuner found fastest. Untimed, it goes to cuDNN by the plan's routes, or else to the
// cost model's choice among our kernels, if they pass the tuner's check. Whatever takes a context runs on its device.
#pragma once

#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

// Of what would run now, which the call that tunes may change.
size_t scratch_bytes(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context);
// Queues the call on the context's stream. Scratch comes from the context's allocator unless `tensors` has enough.
void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors, const bs_cuda_context& context);
// The kernel that the call gets on a device that the caller describes. The strings last until the thread's next call.
bs_cuda_choice explain(const bs_plan& plan, const Problem& problem, const bs_cuda_device& device, bool allow_tf32);

// Throws unless a choice can be made for a call on a device that the caller has described.
void check_description(const Problem& problem, const bs_cuda_device& device);

}  // namespace blocksparse::gpu
