// The depthwise kernels' candidates, which differ in the width of their slabs.
#pragma once

#include "gpu/cuda/common/candidate.h"
#include "gpu/cuda/depthwise/kernels.h"

namespace blocksparse::cuda {

std::vector<Kernel> depthwise_kernels();

namespace depthwise {

// What all the candidates of a call share.
struct Program {
  Columns columns{};
  std::vector<Phase> phases;
  std::vector<TapStack> stacks;
  std::vector<int32_t> pairs;  // of each channel
  int32_t side = 0;            // of the filter gradient's groups of stacks
};

class DepthwiseCandidate final : public Candidate {
 public:
  DepthwiseCandidate(const Request& asked, std::shared_ptr<const Program> shared, int32_t most_packets);

  std::string explain() const override;
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  const Request request;
  const std::shared_ptr<const Program> program;
  Columns columns;
  int32_t blocks = 0, groups = 1, splits = 1;
};

}  // namespace depthwise
}  // namespace blocksparse::cuda
