#include "gpu/cuda/common/costs.h"

#include <cmath>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cuda {
namespace {

constexpr double kBlockStartCycles = 300;
constexpr int64_t kMostPartialBytes = 64 << 20;

}  // namespace

TiledCandidate::TiledCandidate(const Request& asked, const Kernel& offered)
    : request(asked),
      grid(asked.plan.channel_grid(asked.problem.pass)),
      image(asked.plan.image_grid(asked.problem.pass)),
      element_size(element_bytes(asked.problem.dtype)),
      taps(image.taps()),
      phases(image.phase_count()),
      tiles(ceil_div(asked.problem.batch, image.axes[0].tile_samples) * image.tiles.size),
      positions(image.axes[0].tile_samples * image.axes[0].tile_length * image.axes[1].tile_length *
                image.axes[2].tile_length) {
  kernel = offered.name;
}

void TiledCandidate::split_tiles(int64_t thread_blocks_in_split, int64_t resident) {
  const int64_t split_bytes = partial_count * std::max<int64_t>(element_size, 4);
  const int64_t wanted =
      std::min(resident * request.device.multiprocessors / thread_blocks_in_split, kMostPartialBytes / split_bytes);
  tiles_in_split = ceil_div(tiles, std::max<int64_t>(wanted, 1));
  const int64_t splits = ceil_div(tiles, tiles_in_split);
  thread_blocks = splits * thread_blocks_in_split;
  scratch_bytes = kScratchAlignment + splits * split_bytes;
  bytes += 2.0 * splits * split_bytes + request.plan.weight_count() * element_size;
  cycles += 2.0 * splits * split_bytes * kCacheByteCycles;
}

// Few warps on a multiprocessor hide latency less well.
void TiledCandidate::spread_over_device(int64_t resident, int64_t warps) {
  const double on_each = std::ceil(double(thread_blocks) / request.device.multiprocessors);
  const double running = std::min<double>(resident, on_each);
  cycles = (cycles / thread_blocks + kBlockStartCycles) * on_each * (1 + 0.3 / running + 2 / (running * warps));
  cycles = 2 * kLaunchCycles + std::max(cycles, memory_cycles(request));
}

std::string TiledCandidate::explain_with(const std::string& details) const {
  std::string text = join(pass_name(request.problem.pass), " on ", kernel, ": ", thread_blocks, " blocks ", details);
  if (request.problem.pass == BS_UPDAT) text += join("; ", ceil_div(tiles, tiles_in_split), " partial sums");
  return text + join("; ", scratch_bytes, " bytes of scratch");
}

}  // namespace blocksparse::cuda
