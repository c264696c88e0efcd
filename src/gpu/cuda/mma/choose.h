// The kernels on mma.sync, which run any map and layout on the tensor cores from sm_80.
#pragma once

#include "gpu/cuda/common/costs.h"
#include "gpu/cuda/mma/tiling.h"

namespace blocksparse::cuda {

std::vector<Kernel> mma_kernels();

class MmaCandidate final : public TiledCandidate {
 public:
  // `layout` fits the device's shared memory.
  MmaCandidate(const Request& asked, const Kernel& offered, std::shared_ptr<const MmaTiling> tiled,
               const Staging& layout);

  std::string explain() const override;
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  int64_t packed_weights() const { return tiling->block_count() * tiling->block_entries() * taps; }

  const std::shared_ptr<const MmaTiling> tiling;
  const Staging staging;

 private:
  void add_traffic(const ChannelVector& vector, int64_t channels, double rows);
  void add_products(double packets, double other_loads);
  void add_row_tiles();
  void add_jobs(const JobList& jobs);
};

}  // namespace blocksparse::cuda
