// Chooses among a call's candidates by timing them on the user's own GPU, since no cost model fits every one.
#pragma once

#include <mutex>

#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

// False where BLOCKSPARSE_CUDA_TUNING is 0.
bool is_tuning_allowed();

// The first call times the finalists on its own tensors, and waits for them. Each overwrites the whole result and
// nothing else. Until then, as while a graph is being captured, the cost model's choice runs.
class TunedSchedule final : public cuda::Schedule {
 public:
  // `ranked` has the cheapest first. Without `may_time`, that one always runs.
  TunedSchedule(const cuda::Request& request, const cuda::Candidates& ranked, const bs_cuda_context& context,
                bool may_time);

  // Enough for whichever candidate may run.
  static size_t scratch_bytes_of(const cuda::Candidates& ranked, bool may_time);
  size_t scratch_bytes() const override { return scratch_bytes_; }
  void run(const Tensors& tensors, void* stream) const override;

 private:
  struct Scheduled {
    Scheduled() = default;
    Scheduled(const cuda::Candidate& candidate, const bs_cuda_context& context);

    std::shared_ptr<const cuda::Schedule> schedule;
    std::string line;
    bool needs_alignment = false;
  };

  const Scheduled& choose(const Tensors& tensors, void* stream) const;
  void time_finalists(const Tensors& tensors, const bs_cuda_context& context) const;

  const bs_cuda_context context_;
  const bool is_updat_;
  std::string question_;  // all that the choice depends on
  const size_t scratch_bytes_;
  cuda::Candidates finalists_;
  std::shared_ptr<const cuda::Candidate> for_any_alignment_;  // or null

  // No schedule is dropped once it has run a call, since a graph may have captured its tables.
  mutable std::mutex mutex_;
  mutable Scheduled first_, chosen_, unaligned_;
};

// The line of the candidate that ran the calling thread's last call. It lasts until the thread's next call.
const std::string& last_choice();

}  // namespace blocksparse::gpu
