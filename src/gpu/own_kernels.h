// Our own kernels: their candidates for a call in the cost model's order, and the one that a user has forced.
#pragma once

#include "gpu/contender.h"
#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

const std::string& kernel_names();    // separated by spaces
void force_kernel(const char* name);  // null restores the default
bool is_kernel_forced();
int64_t forced_kernel_key();  // for a cache

// The cheapest first, and never none. Needs no device.
cuda::Candidates ranked_candidates(const cuda::Request& request);
// Those of them that take the tensors' alignment.
cuda::Candidates usable_candidates(const cuda::Request& request, const Tensors& tensors);
// Runs any call, whichever kernel is forced.
std::shared_ptr<const cuda::Candidate> plain_candidate(const cuda::Request& request);

Entrant entrant_of(std::shared_ptr<const cuda::Candidate> candidate);
// Those that are worth timing. None takes more scratch than both the limit and the cheapest candidate.
std::vector<Entrant> own_entrants(const cuda::Request& request, const Tensors& tensors, int64_t byte_limit);

}  // namespace blocksparse::gpu
