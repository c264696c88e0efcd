// Puts a tiling on the device, and launches the tensor-core kernels.
#include <optional>

#include "gpu/cuda/common/packed_filter.h"
#include "gpu/cuda/common/split_k.h"
#include "gpu/cuda/common/tiled_schedule.h"
#include "gpu/cuda/mma/choose.h"

namespace blocksparse::cuda {
namespace {

struct DeviceTiling {
  DeviceTiling(const bs_cuda_context& context, const MmaTiling& tiling)
      : channels(context, tiling.channels),
        sources(context, tiling.sources),
        results(context, tiling.results),
        row_tiles(context, tiling.row_tiles),
        first_blocks(context, tiling.first_blocks),
        pairs(context, tiling.pairs()),
        matrix{channels.rows<int32_t>(),  sources.rows<ChannelVector>(), results.rows<ChannelVector>(),
               row_tiles.rows<RowTile>(), first_blocks.rows<int32_t>(),  pairs.rows<int32_t>(),
               tiling.first_blocks.back()} {}

  Upload channels, sources, results, row_tiles, first_blocks, pairs;
  TiledBsr matrix;
};

struct DeviceJobs {
  DeviceJobs(const bs_cuda_context& context, const JobList& list)
      : jobs(context, list.jobs), warp_jobs(context, list.warp_jobs), count(list.jobs.size()) {}

  Upload jobs, warp_jobs;
  int64_t count;
};

class MmaSchedule final : public TiledSchedule {
 public:
  MmaSchedule(const MmaCandidate& candidate, const bs_cuda_context& context)
      : TiledSchedule(candidate, context, candidate.tiling->row_tiles.size()),
        shape_(candidate.tiling->shape_index),
        block_entries_(candidate.tiling->block_entries()),
        staging_(candidate.staging) {
    const bs_plan& plan = candidate.request.plan;
    const Cache::Key key =
        place_of_tables(context, candidate.grid.forward, reinterpret_cast<intptr_t>(candidate.kernel));
    tiling_ = plan.channels->cache.get<DeviceTiling>(key, context, *candidate.tiling);
    if (problem_.pass == BS_UPDAT) {
      jobs_.emplace(context, JobList(*candidate.tiling, candidate.taps, staging_.vectors));
    } else {
      filter_.emplace(plan, problem_, context, candidate.kernel, 0,
                      candidate.packed_weights() * candidate.element_size);
    }
  }

 private:
  void convolve(const Queue& queue, const Convolution& job, const Tensors& tensors) const override {
    const auto packed = filter_->get(tensors, queue.stream, aligned(tensors.scratch), [&](void* to) {
      pack_weights(queue, problem_.dtype, shape_, job.image, tiling_->matrix, tensors.operand, to);
    });
    mma_convolve(queue, problem_.dtype, shape_, job, tiling_->matrix, staging_, packed.get());
  }

  void correlate(const Queue& queue, const Correlation& job, void* filter_gradient) const override {
    mma_correlate(queue, problem_.dtype, shape_, job, tiling_->matrix, staging_,
                  {jobs_->jobs.rows<Job>(), jobs_->count}, jobs_->warp_jobs.rows<WarpJob>());
    sum_splits(queue, problem_.dtype, job, tiling_->matrix.pairs, block_entries_, filter_gradient);
  }

  const int shape_;
  const int32_t block_entries_;
  const Staging staging_;
  std::shared_ptr<const DeviceTiling> tiling_;
  std::optional<PackedFilter> filter_;
  std::optional<DeviceJobs> jobs_;
};

}  // namespace

std::unique_ptr<const Schedule> MmaCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<MmaSchedule>(*this, context);
}

}  // namespace blocksparse::cuda
