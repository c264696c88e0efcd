#include "gpu/cuda/common/tiled_schedule.h"

namespace blocksparse::cuda {
namespace {

Image device_image(const ImagePlan& plan, const ImageGrid& grid, const Upload& copy, int64_t batch) {
  Image image;
  for (int axis = 0; axis < 3; ++axis) {
    image.axes[axis] = grid.axes[axis];
    image.by_tile_length[axis] = grid.magic[kByTileLength + axis];
    image.by_tile_count[axis] = grid.magic[kByTileCount + axis];
    image.by_result_step[axis] = grid.magic[kByResultStep + axis];
    image.magic_trs[axis] = plan.magic_trs[axis];
    image.phases[axis] = copy.twin(grid.phases, plan.store.bytes()).rows + grid.first_phase(axis);
  }
  image.runs = copy.twin(grid.runs, plan.store.bytes()).rows;
  image.tiles = copy.twin(grid.tiles, plan.store.bytes()).rows;
  image.tile_count = grid.tiles.size;
  image.batch = batch;
  return image;
}

}  // namespace

TiledSchedule::TiledSchedule(const TiledCandidate& candidate, const bs_cuda_context& context, int64_t blocks_of_tile)
    : problem_(candidate.request.problem),
      grid_(candidate.grid),
      host_image_(candidate.image),
      scratch_bytes_(candidate.scratch_bytes),
      blocks_of_tile_(blocks_of_tile),
      tiles_(candidate.tiles),
      tiles_in_split_(candidate.tiles_in_split),
      partial_count_(candidate.partial_count),
      facts_(device_facts()) {
  require_range("the product of the strides and the work items", candidate.phases * blocks_of_tile, 1, kMaxIndex);
  const bs_plan& plan = candidate.request.plan;
  image_tables_ = plan.cache.get<Upload>(place_of_tables(context), context, plan.image.store.bytes());
  image_ = device_image(plan.image, host_image_, *image_tables_, problem_.batch);
}

Tensor TiledSchedule::tensor(const void* data, int64_t channels, int64_t positions) const {
  const bool last = problem_.layout == BS_CHANNELS_LAST;
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(data) % 16 == 0 && channels * element_bytes(problem_.dtype) % 16 == 0;
  return {const_cast<void*>(data), channels * positions, last ? 1 : positions, last ? channels : 1, last,
          last && is_aligned};
}

void TiledSchedule::run(const Tensors& tensors, void* stream) const {
  const Queue queue = facts_.queue(stream);
  const Tensor source = tensor(tensors.source, grid_.source_channels, host_image_.source_positions());
  const auto like_result = [&](const void* data) {
    return tensor(data, grid_.result_channels, host_image_.result_positions());
  };
  if (problem_.pass == BS_UPDAT) {
    const Correlation job{image_,          source, like_result(tensors.operand),
                          tiles_in_split_, tiles_, aligned(tensors.scratch),
                          partial_count_};
    return correlate(queue, job, tensors.result);
  }
  const Convolution job{image_,
                        source,
                        like_result(tensors.result),
                        like_result(tensors.epilogue.residual),
                        tensors.epilogue,
                        make_magic(blocks_of_tile_),
                        make_magic(host_image_.phase_count()),
                        0,
                        0};
  convolve(queue, job, tensors);
}

}  // namespace blocksparse::cuda
