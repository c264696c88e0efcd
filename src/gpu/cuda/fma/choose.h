// The kernel of plain multiply-adds, which runs any map, layout and dtype by following the plan's grids.
#pragma once

#include "gpu/cuda/common/costs.h"

namespace blocksparse::cuda {

std::vector<Kernel> fma_kernels();

class FmaCandidate final : public TiledCandidate {
 public:
  FmaCandidate(const Request& asked, const Kernel& offered);

  std::string explain() const override;
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  int32_t lanes = 0;           // of the widest item
  int32_t blocks_of_span = 0;  // thread blocks for each row of updat_grid
};

}  // namespace blocksparse::cuda
