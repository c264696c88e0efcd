// What a family of kernels gives the dispatcher. Its kernels offer candidates for a call, which are estimates and need
// no device. The chosen candidate makes a schedule, which holds its tables on the device and launches the kernels.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "blocksparse_cuda.h"
#include "core/plan.h"

namespace blocksparse::cuda {

// All that a choice depends on. The batch is not empty.
struct Request {
  const bs_plan& plan;
  Problem problem;
  bs_cuda_device device;
  bool allow_tf32;
};

// Serves any number of threads and streams at once. Its plan outlives it, but its candidate need not.
class Schedule {
 public:
  virtual ~Schedule() = default;

  virtual size_t scratch_bytes() const = 0;
  // Queues the call and returns. `tensors` has enough scratch.
  virtual void run(const Tensors& tensors, void* stream) const = 0;
};

// One way to run a call.
class Candidate {
 public:
  virtual ~Candidate() = default;

  // One line, which starts as in "fprop on mma8: ".
  virtual std::string explain() const = 0;
  // Uploads the tables to the current device, and waits for them.
  virtual std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const = 0;

  const char* kernel = nullptr;
  int32_t kind = 0;   // within its kernel, where the cost model may misjudge one against another
  double cycles = 0;  // from the first launch to the end of the last
  double flops = 0;   // issued, zeros included
  double bytes = 0;   // that the thread blocks read and write; caches serve what repeats
  int64_t scratch_bytes = 0;
  bool needs_alignment = false;  // of its images to 16 bytes, which only a call shows
};

using Candidates = std::vector<std::shared_ptr<const Candidate>>;

struct Offer {
  Candidates candidates;
  const char* obstacle;  // why there are none, as in "it needs sm_80"
};

// What a user can force by name.
struct Kernel {
  const char* name;
  Offer (*offer)(const Request& request, const Kernel& kernel);
  int variant;  // for the family's own use
};

using Family = std::vector<Kernel> (*)();

}  // namespace blocksparse::cuda
