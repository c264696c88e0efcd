// Chooses how to run a call by timing its contenders on the user's own GPU, since no cost model fits every one.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "gpu/contender.h"
#include "gpu/cuda/common/candidate.h"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::gpu {

// False where BLOCKSPARSE_CUDA_TUNING is 0.
bool is_tuning_allowed();

// One pass of a plan at one batch size, on one device, under one set of options. Thread-safe.
class Tuner {
 public:
  struct Choice {
    std::string line;
    std::shared_ptr<const Contender> contender;  // null where timing decided nothing
  };
  using ListEntrants = std::function<std::vector<Entrant>(const cuda::Request&)>;

  Tuner(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context)
      : request_{plan, problem, cuda::device_facts().description, context.allow_tf32 != 0} {}

  // The first call times the entrants on its own tensors, and waits for them. Each overwrites the whole result and
  // nothing else. While a graph is being captured nothing is timed, so there may be no choice yet.
  Choice choose(const Tensors& tensors, const bs_cuda_context& context, const ListEntrants& list_entrants) const;
  // Enough for each choice so far, or -1 if there is none.
  int64_t scratch_bytes() const;

 private:
  // cuDNN pays for an epilogue with one more trip through memory, and each contender in its own way for weights that
  // are not prepared. So each of the four cases has its choice.
  using Case = std::pair<bool, bool>;

  const cuda::Request request_;
  mutable std::mutex mutex_;
  mutable std::map<Case, Choice> choices_;  // none is ever dropped, since a graph may have captured its tables
};

}  // namespace blocksparse::gpu
