// Queues a layout: the copies, cuDNN's calls, our kernels for the other blocks, and the sum of it all.
#pragma once

#include "gpu/cuda/common/packed_filter.h"
#include "gpu/cudnn/layout.h"
#include "gpu/own_kernels.h"

namespace blocksparse::cudnn {

// The scratch of our kernels, for the blocks that the layout leaves to them. Needs no device.
int64_t rest_bytes(const Layout& layout, const cuda::Request& request);

class Execution {
 public:
  // Runs one call of the layout on operands that are ready, with the workspace.
  using RunCall = std::function<void(size_t call, const Operands& operands, void* workspace)>;

  // Uploads the layout's tables to the current device.
  Execution(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, const Layout& layout);

  void run(const Tensors& tensors, void* stream, const RunCall& run_call) const;

 private:
  void move_weights(const cuda::Queue& queue, const void* own, void* copy) const;
  cuda::ImageShape shape(bool of_inputs) const;
  void* prepare(const cuda::Queue& queue, const Side& side, bool is_input, const void* tensor, char* scratch) const;

  const bs_plan& plan_;
  const Problem call_;
  const Layout& layout_;
  const cuda::DeviceFacts facts_;
  // Its scratch counts against the limit, so it must not depend on a race between kernels.
  const std::unique_ptr<const cuda::Schedule> rest_;
  const cuda::Upload channels_, moves_, first_terms_, terms_, first_pairs_, next_pairs_;
  const cuda::PackedFilter filter_;
};

}  // namespace blocksparse::cudnn
