// Chooses the kernel of a call: a pure function of the plan, the call and a description of the device.
#pragma once

#include <memory>
#include <string>

#include "blocksparse_cuda.h"
#include "gpu/cuda/cells.h"

namespace blocksparse::cuda {

struct Kernel {
  const char* name;
  int shape;  // in kMmaShapes, or -1 for the FMA kernels
  Order order;
};

const std::string& kernel_names();
const Kernel* forced_kernel();  // or null
void force_kernel(const char* name);

struct Choice {
  Choice(const bs_plan& plan, const Problem& call, const bs_cuda_device& device, bool allow_tf32, const Kernel* forced);

  std::string explain() const;
  bool uses_tensor_cores() const { return kernel->shape >= 0; }

  const Kernel* kernel = nullptr;
  int32_t pass = 0;
  int64_t blocks = 0;
  double flops = 0, bytes = 0, cycles = 0;
  int64_t scratch_bytes = 0;

  // The filter gradient:
  int64_t tiles_in_all = 0, tiles_in_share = 0, partial_count = 0;
  // The FMA kernels:
  int32_t lanes = 0, chunks = 0;
  // The tensor-core kernels:
  std::shared_ptr<const CellTiling> cells;
  std::shared_ptr<const JobList> jobs;
  Staging staging{};

 private:
  Choice() = default;
  friend class Chooser;
};

// Throws unless a choice can be made for a call on a device that the caller has described.
void check_description(const bs_plan& plan, const Problem& call, const bs_cuda_device& device);

// Scratch may have any alignment, and its use starts at the next multiple of this.
constexpr int64_t kScratchAlignment = 256;

}  // namespace blocksparse::cuda
