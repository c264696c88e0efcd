// The part of a schedule that the kernels which walk the plan's image tiles have in common.
#pragma once

#include "gpu/cuda/common/arguments.h"
#include "gpu/cuda/common/costs.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cuda {

class TiledSchedule : public Schedule {
 public:
  size_t scratch_bytes() const final { return scratch_bytes_; }
  void run(const Tensors& tensors, void* stream) const final;

 protected:
  // Uploads the image tables. Each tile and phase takes `blocks_of_tile` thread blocks of a convolution.
  TiledSchedule(const TiledCandidate& candidate, const bs_cuda_context& context, int64_t blocks_of_tile);

  virtual void convolve(const Queue& queue, const Convolution& job, const Tensors& tensors) const = 0;
  virtual void correlate(const Queue& queue, const Correlation& job, void* filter_gradient) const = 0;

  const Problem problem_;

 private:
  Tensor tensor(const void* data, int64_t channels, int64_t positions) const;

  const ChannelGrid& grid_;
  const ImageGrid& host_image_;
  const int64_t scratch_bytes_, blocks_of_tile_, tiles_, tiles_in_split_, partial_count_;
  const DeviceFacts facts_;
  std::shared_ptr<const Upload> image_tables_;
  Image image_;
};

}  // namespace blocksparse::cuda
