// Validation of the routes to cuDNN.
#include "core/plan.h"

namespace blocksparse {

RoutePlan::RoutePlan(std::string_view bytes, const ChannelPlan& channels)
    : store(bytes),
      calls(store.directory().table<CudnnCall>("cudnn_calls", kCudnnCalls)),
      blocks(store.directory().table<int32_t>("cudnn_blocks", kCudnnBlocks)) {
  const Table<Block> all = channels.fprop.blocks;
  Coverage routed("cudnn_blocks", all.size);
  for (int32_t block : blocks) routed.claim(block);
  for (int32_t block = 0; block < all.size; ++block) {
    if (!routed.has(block)) other_blocks.push_back(block);
  }

  int64_t next = 0;
  for (const CudnnCall& call : calls) {
    require_intact(call.first_block == next && call.block_count > 0 && call.block_count <= blocks.size - next,
                   "cudnn_calls row ", &call - calls.rows, " does not follow the row before it within cudnn_blocks");
    const Block& first = all[blocks[next]];
    for (int32_t block : blocks_of(call)) {
      require_intact(all[block].input_count == first.input_count && all[block].output_count == first.output_count,
                     "cudnn_calls row ", &call - calls.rows, " holds blocks of different sizes");
    }
    next += call.block_count;
  }
  require_intact(next > 0 && next == blocks.size, "cudnn_calls holds ", next, " of ", blocks.size, " cudnn_blocks");
}

}  // namespace blocksparse

using namespace blocksparse;

void bs_plan::set_routes(std::string_view route_bytes) {
  auto checked = std::make_unique<const RoutePlan>(route_bytes, *channels);
  if (const std::vector<int32_t>& others = checked->other_blocks; !others.empty()) {
    auto plan = std::make_unique<const bs_plan>(route_bytes, image.store.bytes());
    const ChannelGrid &part = plan->channels->fprop, &whole = channels->fprop;
    const auto is_same = [&](const Block& block, int32_t original) {
      return block.input_count == whole.blocks[original].input_count &&
             block.output_count == whole.blocks[original].output_count;
    };
    require_intact(part.source_channels == whole.source_channels && part.result_channels == whole.result_channels &&
                       std::equal(part.blocks.begin(), part.blocks.end(), others.begin(), others.end(), is_same),
                   "the routes' channel tables are not those of the blocks that cuDNN does not take");
    rest = std::move(plan);
  }
  routes = std::move(checked);
}
