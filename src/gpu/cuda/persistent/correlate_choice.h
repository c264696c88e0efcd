// A way to run the filter gradient: the steps cut into jobs, and jobs that read the same sectors gathered into panels.
#pragma once

#include "gpu/cuda/persistent/choose.h"

namespace blocksparse::cuda::persistent {

// The sectors of the output gradient are numbered after those of the sources.
inline int32_t first_gradient_sector(const Request& request) {
  return (request.plan.channels->sizes.in_channels + kSectorChannels - 1) / kSectorChannels;
}

struct PlannedJob {
  const StepShape& shape() const { return steps[0]->shape; }
  int32_t fragments() const { return steps.size() * shape().fragments(); }

  int32_t channel;  // the first of its results
  std::vector<const PlannedStep*> steps;
};

// A panel whose members are jobs.
struct JobPanel : Panel {
  // The warp of each job's replicas.
  std::vector<int32_t> deal(const std::vector<PlannedJob>& jobs, int32_t replicas, int32_t warps) const;

  int32_t source_sectors = 0;
  double fragments = 0, steps = 0, halo_rows = 0, groups = 0;
  double longest_fragments = 0, longest_steps = 0;  // of a job
};

class CorrelateCandidate final : public PersistentCandidate {
 public:
  using PersistentCandidate::PersistentCandidate;

  // False if it does not fit. `busiest` has the fragments of each panel's busiest scheduler.
  bool estimate(const std::vector<double>& busiest);
  std::string explain() const override;
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  std::shared_ptr<const std::vector<PlannedJob>> jobs;
  std::shared_ptr<const std::vector<JobPanel>> panels;
  int32_t replicas = 0;
};

}  // namespace blocksparse::cuda::persistent
