// All that a call on one GPU needs besides its tensors: the choice of kernel, and the tables on the device.
#pragma once

#include <optional>

#include "gpu/cuda/choose.h"
#include "gpu/cuda/device_tables.h"

namespace blocksparse::cuda {

class Schedule {
 public:
  // For the current device, and a batch that is not empty.
  static std::shared_ptr<const Schedule> of(const bs_plan& plan, const Problem& call, const bs_cuda_context& context);
  Schedule(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, const Kernel* forced);

  size_t scratch_bytes() const { return choice_.scratch_bytes; }
  void run(const Tensors& tensors, void* stream) const;

 private:
  Tensor tensor(const void* data, int64_t channels, int64_t positions) const;
  void convolve(const Queue& queue, const Tensors& tensors, bool relu, void* scratch) const;
  void correlate(const Queue& queue, const Tensors& tensors, void* scratch) const;

  const Problem call_;
  const ImageGrid& host_image_;
  const DeviceFacts facts_;
  const Choice choice_;
  std::shared_ptr<const Upload> image_tables_, channel_tables_;
  std::shared_ptr<const DeviceCells> cells_;
  std::optional<Upload> jobs_, warp_jobs_;
  Image image_;
  ChannelGrid grid_;
  Table<UpdatItem> spans_{};
};

}  // namespace blocksparse::cuda
