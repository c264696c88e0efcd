// Decides what may run a call. The plain kernel always may. Any other contender must first give the plain kernel's
// result in a trial on this device, in this process. Timing then picks the fastest, since no cost model fits every GPU.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "gpu/contender.h"
#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

// False where BLOCKSPARSE_CUDA_TUNING is 0.
bool is_tuning_allowed();
// See bs_cuda_skip_checks.
void skip_checks(bool is_skipping);

// One pass of a plan at one batch size, on one device, under one set of options. Thread-safe.
//
// A method that holds a trial waits for the stream. None is held while a graph is being captured, or if the device has
// no room for it; a later call tries again.
class Tuner {
 public:
  struct Choice {
    std::string line;
    std::shared_ptr<const Contender> contender;  // null for none
    bool is_cudnn = false;
  };
  using ListEntrants = std::function<std::vector<Entrant>(const cuda::Request&)>;

  Tuner(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context);

  // The fastest entrant that passes. None if there is nothing to choose from.
  Choice fastest(const Tensors& tensors, const bs_cuda_context& context, const ListEntrants& list_entrants) const;
  // The entrant, if it passes. Throws if it cannot be made.
  Choice if_passed(const Entrant& entrant, const Tensors& tensors, const bs_cuda_context& context) const;
  // The first of our kernels in the cost model's order that passes, or else the plain kernel.
  Choice cheapest(const Tensors& tensors, const bs_cuda_context& context) const;

  // Enough for each choice so far, or -1 if there is none.
  int64_t scratch_bytes() const { return scratch_bytes_; }
  const cuda::Request& request() const { return request_; }

 private:
  class Judge;

  // All else that tells two calls apart: a kernel may be right or fast with one epilogue or alignment, and not another.
  using Case = uint32_t;
  struct Record {
    std::optional<Choice> fastest, cheapest;
    std::map<std::string, Choice> passed;  // of if_passed
  };

  const Choice& plain(const bs_cuda_context& context) const;
  const Choice& note_scratch(const Choice& choice) const;

  const cuda::Request request_;
  mutable std::mutex mutex_;
  mutable std::map<Case, Record> records_;
  mutable std::map<std::string, std::string> faults_;  // of each line that has been dropped
  mutable Choice plain_;
  mutable std::atomic<int64_t> scratch_bytes_{-1};
};

}  // namespace blocksparse::gpu
