// Puts the plan's channel tables on the device, and launches the FMA kernels.
#include "gpu/cuda/common/split_k.h"
#include "gpu/cuda/common/tiled_schedule.h"
#include "gpu/cuda/fma/choose.h"
#include "gpu/cuda/fma/kernels.h"

namespace blocksparse::cuda {
namespace {

class FmaSchedule final : public TiledSchedule {
 public:
  FmaSchedule(const FmaCandidate& candidate, const bs_cuda_context& context)
      : TiledSchedule(candidate, context, candidate.grid.items.size),
        lanes_(candidate.lanes),
        blocks_of_span_(candidate.blocks_of_span),
        grid_(candidate.grid) {
    const ChannelPlan& channels = *candidate.request.plan.channels;
    tables_ = channels.cache.get<Upload>(place_of_tables(context), context, channels.store.bytes());
    spans_ = channels.updat;
    const auto move_to_device = [&](auto&... tables) {
      ((tables = tables_->twin(tables, channels.store.bytes())), ...);
    };
    move_to_device(grid_.blocks, grid_.channels, grid_.items, grid_.results, grid_.links, grid_.places, spans_);
  }

 private:
  void convolve(const Queue& queue, const Convolution& job, const Tensors& tensors) const override {
    fma_convolve(queue, problem_.dtype, lanes_, job, grid_, tensors.operand);
  }

  void correlate(const Queue& queue, const Correlation& job, void* filter_gradient) const override {
    fma_correlate(queue, problem_.dtype, lanes_, job, grid_, spans_, blocks_of_span_);
    sum_splits(queue, problem_.dtype, job, nullptr, 1, filter_gradient);
  }

  const int32_t lanes_, blocks_of_span_;
  std::shared_ptr<const Upload> tables_;
  ChannelGrid grid_;
  Table<UpdatItem> spans_;
};

}  // namespace

std::unique_ptr<const Schedule> FmaCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<FmaSchedule>(*this, context);
}

}  // namespace blocksparse::cuda
