// A call that is handed to cuDNN in one layout, and the contenders that run it on one choice of engines or another.
#pragma once

#include <mutex>
#include <optional>

#include "gpu/contender.h"
#include "gpu/cudnn/execution.h"
#include "gpu/cudnn/selection.h"

namespace blocksparse::cudnn {

// How many engines the tuner may time for a preference. `fastest` is the number for BS_FASTEST.
size_t timed_engines(int32_t preference, size_t fastest);

// Thread-safe. Throws BS_UNAVAILABLE, with the reason, where the limit or cuDNN leaves a call without an engine.
class Delegation : public std::enable_shared_from_this<Delegation> {
 public:
  Delegation(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, Layout layout);
  ~Delegation();

  // `rank` is as in Selector::select.
  std::shared_ptr<const gpu::Contender> contender(int32_t preference, size_t rank) const;

 private:
  class OnEngines;

  const Layout layout_;
  mutable std::optional<Selector> selector_;
  const Execution execution_;
  mutable std::mutex mutex_;  // an engine serves one thread at a time
};

}  // namespace blocksparse::cudnn
