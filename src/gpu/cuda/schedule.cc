#include "gpu/cuda/schedule.h"

#include "core/arithmetic.h"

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

std::shared_ptr<const Schedule> Schedule::of(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  const Kernel* forced = forced_kernel();
  const Cache::Key key{call.pass,
                       call.dtype,
                       call.layout,
                       call.batch,
                       current_device(),
                       reinterpret_cast<intptr_t>(context.tables.pool),
                       context.allow_tf32 != 0,
                       reinterpret_cast<intptr_t>(forced)};
  return plan.cache.get<Schedule>(key, plan, call, context, forced);
}

Schedule::Schedule(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, const Kernel* forced)
    : call_(call),
      host_image_(plan.image_grid(call.pass)),
      facts_(device_facts()),
      choice_(plan, call, facts_.description, context.allow_tf32, forced),
      grid_(plan.channel_grid(call.pass)) {
  const int64_t device = current_device(), pool = reinterpret_cast<intptr_t>(context.tables.pool);
  image_tables_ = plan.cache.get<Upload>({device, pool}, context, plan.image.store.bytes());
  image_ = device_image(plan.image, host_image_, *image_tables_, call.batch);

  const ChannelPlan& channels = *plan.channels;
  if (choice_.uses_tensor_cores()) {
    const Cache::Key key{device, pool, grid_.forward, reinterpret_cast<intptr_t>(choice_.kernel)};
    cells_ = channels.cache.get<DeviceCells>(key, context, *choice_.cells);
    if (!choice_.jobs) return;
    jobs_.emplace(context, choice_.jobs->jobs);
    warp_jobs_.emplace(context, choice_.jobs->warp_jobs);
    return;
  }
  channel_tables_ = channels.cache.get<Upload>({device, pool}, context, channels.store.bytes());
  spans_ = channels.updat;
  const auto move_to_device = [&](auto&... tables) {
    ((tables = channel_tables_->twin(tables, channels.store.bytes())), ...);
  };
  move_to_device(grid_.blocks, grid_.channels, grid_.items, grid_.results, grid_.links, grid_.places, spans_);
}

Tensor Schedule::tensor(const void* data, int64_t channels, int64_t positions) const {
  const bool last = call_.layout == BS_CHANNELS_LAST;
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(data) % 16 == 0 && channels * element_bytes(call_.dtype) % 16 == 0;
  return {const_cast<void*>(data), channels * positions, last ? 1 : positions, last ? channels : 1, last,
          last && is_aligned};
}

void Schedule::run(const Tensors& tensors, void* stream) const {
  const bool relu = tensors.epilogue.activation == BS_RELU;
  const Queue queue{stream, {facts_.most_blocks[0], facts_.most_blocks[1]}};
  void* scratch = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(tensors.scratch), kScratchAlignment));
  call_.pass == BS_UPDAT ? correlate(queue, tensors, scratch) : convolve(queue, tensors, relu, scratch);
}

void Schedule::convolve(const Queue& queue, const Tensors& tensors, bool relu, void* scratch) const {
  const int64_t items = cells_ ? choice_.cells->panels.size() : grid_.items.size;
  const int64_t phases = int64_t{image_.axes[0].result_step} * image_.axes[1].result_step * image_.axes[2].result_step;
  require_range("the product of the strides and the work items", phases * items, 1, kMaxIndex);
  const Convolution job{image_,
                        tensor(tensors.source, grid_.source_channels, host_image_.source_positions()),
                        tensor(tensors.result, grid_.result_channels, host_image_.result_positions()),
                        tensors.epilogue.bias,
                        relu,
                        make_magic(items),
                        make_magic(phases),
                        0,
                        0};
  if (!cells_) return fma_convolve(queue, call_.dtype, choice_.lanes, job, grid_, tensors.operand);
  pack_weights(queue, call_.dtype, choice_.kernel->shape, image_, cells_->cells, tensors.operand, scratch);
  mma_convolve(queue, call_.dtype, choice_.kernel->shape, job, cells_->cells, choice_.staging, scratch);
}

void Schedule::correlate(const Queue& queue, const Tensors& tensors, void* scratch) const {
  const Correlation job{image_,
                        tensor(tensors.source, grid_.source_channels, host_image_.source_positions()),
                        tensor(tensors.operand, grid_.result_channels, host_image_.result_positions()),
                        choice_.tiles_in_share,
                        choice_.tiles_in_all,
                        scratch,
                        choice_.partial_count};
  if (!cells_) {
    fma_correlate(queue, call_.dtype, choice_.lanes, job, grid_, spans_, choice_.chunks);
    return sum_shares(queue, call_.dtype, job, nullptr, 1, tensors.result);
  }
  const Table<Job> jobs{jobs_->rows<Job>(), table_of(choice_.jobs->jobs).size};
  mma_correlate(queue, call_.dtype, choice_.kernel->shape, job, cells_->cells, choice_.staging, jobs,
                warp_jobs_->rows<WarpJob>());
  sum_shares(queue, call_.dtype, job, cells_->cells.pairs, choice_.cells->cell_entries(), tensors.result);
}

}  // namespace blocksparse::cuda
