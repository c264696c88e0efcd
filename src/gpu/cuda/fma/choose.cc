#include "gpu/cuda/fma/choose.h"

#include "core/arithmetic.h"
#include "gpu/cuda/fma/kernels.h"

namespace blocksparse::cuda {
namespace {

constexpr double kFmaCycles = 1.0 / 80;
constexpr int64_t kResident = 4;

Offer offer(const Request& request, const Kernel& kernel) {
  return {{std::make_shared<FmaCandidate>(request, kernel)}, nullptr};
}

}  // namespace

std::vector<Kernel> fma_kernels() { return {{"fma", offer, 0}}; }

FmaCandidate::FmaCandidate(const Request& asked, const Kernel& offered) : TiledCandidate(asked, offered) {
  const bs_plan& plan = request.plan;
  double feeds = 0, products = 0;
  for (const Item& item : grid.items) {
    lanes = std::max<int32_t>(lanes, item.lanes);
    feeds += item.feed_count;
    products += double(item.feed_count) * std::max<int>(item.lanes, 4);
  }
  const double gathered = tiles * (feeds * taps + double(grid.result_channels) * phases) * positions;
  flops = 2.0 * tiles * products * taps * kTilePositions;
  bytes = gathered * element_size;
  cycles = flops / 2 * kFmaCycles + gathered * kGatheredElementCycles;
  if (request.problem.pass == BS_UPDAT) {
    for (const UpdatItem& span : plan.channels->updat) {
      const int64_t blocks = ceil_div(span.feed_count * taps, kFmaSteps);
      blocks_of_span = std::max<int64_t>(blocks_of_span, blocks);
      bytes += double(tiles) * (blocks - (span.first_feed == 0)) * grid.items[span.item].result_count * positions *
               element_size;
    }
    partial_count = plan.weight_count();
    split_tiles(plan.channels->updat.size * blocks_of_span, 2 * kResident);
  } else {
    thread_blocks = tiles * phases * grid.items.size;
    bytes += double(tiles) * plan.weight_count() * element_size;
  }
  spread_over_device(kResident, kFmaThreads / kWarpSize);
}

std::string FmaCandidate::explain() const { return explain_with(join("of up to ", lanes, " lanes")); }

}  // namespace blocksparse::cuda
