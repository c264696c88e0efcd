// What the core asks of a kind of device. An object serves one call, with that call's threads, stream and allocators.
#pragma once

#include <functional>

#include "core/folding.h"
#include "core/plan.h"

namespace blocksparse {

class Backend {
 public:
  using Memory = std::shared_ptr<void>;  // of any alignment
  using Fill = std::function<void(void* memory)>;

  virtual ~Backend() = default;

  virtual size_t scratch_bytes(const bs_plan& plan, const Problem& problem) const = 0;
  // Allocates its scratch if `tensors` has none.
  virtual void run(const bs_plan& plan, const Problem& problem, const Tensors& tensors) const = 0;

  virtual void fold(const Folding& job) const = 0;
  virtual void round(const Rounding& job) const = 0;

  // For the length of the call. Throws if there is no room.
  virtual Memory scratch(size_t bytes) const = 0;
  // Memory that outlasts the call, filled and ready for any thread or stream. Null if that cannot be had now.
  virtual Memory keep(size_t bytes, const Fill& fill) const = 0;
  // Has such memory last for as long as the work of this call may be replayed.
  virtual void hold(const Memory&) const {}
  // Equal for calls that can read what the other has kept.
  virtual Cache::Key place() const = 0;
};

// The call must outlive its back end.
std::unique_ptr<Backend> make_cpu_backend(const bs_call& call);
std::unique_ptr<Backend> make_cuda_backend(const bs_call& call);

}  // namespace blocksparse
