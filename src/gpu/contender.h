// What the tuner chooses among: our kernels' candidates and cuDNN's engines alike.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "blocksparse_cuda.h"
#include "core/problem.h"

namespace blocksparse::gpu {

// A way to run a call, with its tables on the device. Serves any number of threads at once.
class Contender {
 public:
  virtual ~Contender() = default;

  virtual size_t scratch_bytes() const = 0;
  // Queues the call. `tensors` has enough scratch.
  virtual void run(const Tensors& tensors, const bs_cuda_context& context) const = 0;
};

// A contender before any time or memory has gone into it. One that cannot be made or run throws BS_UNAVAILABLE or
// BS_OUT_OF_MEMORY, and drops out.
struct Entrant {
  std::string line;  // tells it from all others, and starts as in "fprop on mma8: "
  double flops;      // that it issues, or 0 if unknown
  bool is_cudnn;
  bool is_leading;  // it is timed even once the time for tuning is up
  std::function<std::shared_ptr<const Contender>(const bs_cuda_context&)> make;
  bool is_plain = false;  // the kernel that all others are held to
};

}  // namespace blocksparse::gpu
