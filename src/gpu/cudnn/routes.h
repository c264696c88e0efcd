// Runs a plan's routes where cuDNN, the limit and the free memory allow it.
#pragma once

#include "blocksparse_cuda.h"
#include "gpu/contender.h"
#include "gpu/cudnn/selection.h"

namespace blocksparse::cudnn {

// Queues the call on an entrant, or returns false if that has not passed its check. Throws if it fails or has no room.
using RunEntrant = std::function<bool(const gpu::Entrant&)>;

// These two are for a batch that is not empty. What the preferred engines need in all, or 0 if the call is left to our
// kernels.
int64_t scratch_bytes(const bs_plan& plan, const Problem& call, const bs_cuda_context& context);
// False if the call is left to our kernels. Either way the thread's report says what happened.
bool try_routes(const bs_plan& plan, const Problem& call, const Tensors& tensors, const bs_cuda_context& context,
                const RunEntrant& run);

std::vector<gpu::Entrant> entrants_of_routes(const bs_plan& plan, const Problem& call, int32_t preference);
// Loads cuDNN. If that fails, a plan with routes gets its warning.
bool is_available(const bs_plan& plan);

const bs_cudnn_report& last_report();
void forget_warning();  // which otherwise outlasts later reports
void report_selection(const Selection& selection);
void report_own_kernels(const std::string& reason);

}  // namespace blocksparse::cudnn
