#include "gpu/cuda/mma/choose.h"

#include <cmath>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/mma/staging.h"

namespace blocksparse::cuda {
namespace {

constexpr double kStageCycles = 100;

// A kernel's variant is its place in kMmaShapes.
template <ChannelOrder kOrder>
Offer offer(const Request& request, const Kernel& kernel) {
  const Problem& problem = request.problem;
  if (request.device.architecture < 80) return {{}, "it needs sm_80"};
  if (problem.dtype == BS_FLOAT64) return {{}, "it has no float64"};
  if (problem.dtype == BS_FLOAT32 && !request.allow_tf32) return {{}, "tf32 is turned off"};

  Offer offer{{}, "its halo does not fit shared memory"};
  const ImageGrid& image = request.plan.image_grid(problem.pass);
  const std::optional<Halo> halo = make_halo(image);
  if (!halo) return offer;
  const auto tiling = MmaTiling::of(*request.plan.channels, problem.pass != BS_BPROP, kOrder, kernel.variant);
  if (tiling->block_count() * tiling->block_entries() > kMaxIndex / image.taps()) {
    return {{}, "its BSR blocks exceed 2^31 weights"};
  }
  for (int32_t vectors : {16, 8, 4, 2}) {
    const Staging staging = make_staging(*halo, image, problem, tiling->shape, vectors, tiling->most_sources());
    if (staging.shared_bytes > request.device.shared_bytes) continue;
    offer.candidates.push_back(std::make_shared<MmaCandidate>(request, kernel, tiling, staging));
  }
  return offer;
}

}  // namespace

std::vector<Kernel> mma_kernels() {
  const auto natural = offer<ChannelOrder::kNatural>, sorted = offer<ChannelOrder::kSorted>;
  return {{"mma8", natural, 0},       {"mma16", natural, 1},       {"mma32", natural, 2},
          {"mma8-sorted", sorted, 0}, {"mma16-sorted", sorted, 1}, {"mma32-sorted", sorted, 2}};
}

MmaCandidate::MmaCandidate(const Request& asked, const Kernel& offered, std::shared_ptr<const MmaTiling> tiled,
                           const Staging& layout)
    : TiledCandidate(asked, offered), tiling(std::move(tiled)), staging(layout) {
  const MmaShape shape = tiling->shape;
  // The driver keeps 1 KiB for each thread block. Registers allow what the kernels' launch bounds ask for.
  const int64_t by_memory = (request.device.shared_bytes + 1024) / (staging.shared_bytes + 1024);
  if (request.problem.pass == BS_UPDAT) {
    const int64_t resident = std::min<int64_t>(by_memory, shape.correlate_blocks);
    const JobList jobs(*tiling, taps, staging.vectors);
    add_jobs(jobs);
    partial_count = packed_weights();
    split_tiles(jobs.jobs.size(), resident);
    spread_over_device(resident, kJobWarps);
  } else {
    add_row_tiles();
    spread_over_device(std::min<int64_t>(by_memory, shape.convolve_blocks), shape.warp_tiles);
  }
}

// Of moving 8 channels at `rows` positions of every tile.
void MmaCandidate::add_traffic(const ChannelVector& vector, int64_t channels, double rows) {
  if (vector.used == 0) return;
  const bool is_copied =
      request.problem.layout == BS_CHANNELS_LAST && channels * element_size % 16 == 0 && vector.start >= 0;
  bytes += 8 * rows * tiles * element_size;
  cycles += 8 * rows * tiles * (is_copied ? element_size * kCacheByteCycles : kGatheredElementCycles);
}

// Of a warp's products with `packets` times 16 bytes of each position of every tile.
void MmaCandidate::add_products(double packets, double other_loads) {
  const int rows = tiling->shape.warp_rows;
  const double steps = std::ceil(positions / 16.0) * tiles;
  flops += steps * packets * rows * 2 * 16 * 8 * (16 / element_size);
  cycles += steps * std::max(packets / 2 * rows * kMmaCycles, (packets / 2 + other_loads) * kMatrixLoadCycles);
}

void MmaCandidate::add_row_tiles() {
  for (const ChannelVector& source : tiling->sources) {
    add_traffic(source, grid.source_channels, phases * staging.halo.positions);
  }
  for (const ChannelVector& result : tiling->results) add_traffic(result, grid.result_channels, phases * positions);
  add_products(double(tiling->block_count()) * taps * element_size / 2, 0);
  // Each stage waits at a barrier, and one narrower than a cache line uses only part of what it fetches.
  for (const RowTile& row_tile : tiling->row_tiles) {
    cycles += kStageCycles * tiles * phases * ceil_div(row_tile.source_count, staging.vectors);
  }
  const int64_t packed_bytes = packed_weights() * element_size;
  bytes += (tiles + 1.0) * packed_bytes + request.plan.weight_count() * element_size;
  cycles += tiles * (packed_bytes * kCacheByteCycles / 2);  // a multiprocessor's cache serves some
  thread_blocks = tiles * phases * tiling->row_tiles.size();
  scratch_bytes = kScratchAlignment + packed_bytes;
}

void MmaCandidate::add_jobs(const JobList& jobs) {
  const int warp_rows = tiling->shape.warp_rows, rows = tiling->shape.warp_tiles * warp_rows;
  for (const Job& job : jobs.jobs) {
    for (const ChannelVector& source : table_of(tiling->sources).slice(job.first_source, job.source_count)) {
      add_traffic(source, grid.source_channels, staging.halo.positions);
    }
    for (int row = 0; row < rows; ++row) {
      if (!(job.warp_tiles >> row / warp_rows & 1)) continue;
      add_traffic(tiling->results[job.row_tile * rows + row], grid.result_channels, positions);
    }
  }
  for (const WarpJob& job : jobs.warp_jobs) {
    if (job.slice_count > 0)
      add_products(round_up(job.slice_count, 2) * element_size / 2, warp_rows * element_size / 4.0);
  }
}

std::string MmaCandidate::explain() const {
  return explain_with(join("over ", tiling->block_count(), " BSR blocks in ", tiling->row_tiles.size(),
                           " row tiles, staging ", 8 * staging.vectors, " channels of ", staging.halo.positions,
                           " positions in ", staging.shared_bytes, " bytes of shared memory"));
}

}  // namespace blocksparse::cuda
