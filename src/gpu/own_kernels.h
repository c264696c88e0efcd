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
// Those that are worth timing. None takes more scratch than both the limit and the cheapest candidate.
std::vector<Entrant> own_entrants(const cuda::Request& request, int64_t byte_limit);

// The cost model's choice, or for images that are not aligned the cheapest candidate that takes them.
class UntimedSchedule {
 public:
  // For the current device and a batch that is not empty. Cached on the plan.
  static std::shared_ptr<const UntimedSchedule> of(const bs_plan& plan, const Problem& problem,
                                                   const bs_cuda_context& context);
  UntimedSchedule(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context);

  static size_t scratch_bytes_of(const cuda::Request& request);  // needs no device
  size_t scratch_bytes() const { return scratch_bytes_; }
  // Queues the call, and returns the line of the candidate that ran. `tensors` has enough scratch.
  const std::string& run(const Tensors& tensors, void* stream) const;

 private:
  struct Scheduled {
    std::string line;
    std::unique_ptr<const cuda::Schedule> schedule;
  };

  const cuda::Request request_;
  const bs_cuda_context context_;
  const size_t scratch_bytes_;
  std::shared_ptr<const cuda::Candidate> for_any_alignment_;  // or null
  bool needs_alignment_;
  Scheduled first_;
  mutable std::mutex mutex_;
  mutable Scheduled unaligned_;
};

}  // namespace blocksparse::gpu
