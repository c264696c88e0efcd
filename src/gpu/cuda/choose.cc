#include "gpu/cuda/choose.h"

#include <strings.h>

#include <atomic>
#include <cmath>

#include "core/arithmetic.h"
#include "gpu/cuda/staging.h"

namespace blocksparse::cuda {
namespace {

constexpr Kernel kKernels[] = {
    {"fma", -1, Order::kNatural},        {"mma8", 0, Order::kNatural},       {"mma16", 1, Order::kNatural},
    {"mma32", 2, Order::kNatural},       {"mma8-sorted", 0, Order::kSorted}, {"mma16-sorted", 1, Order::kSorted},
    {"mma32-sorted", 2, Order::kSorted},
};

// Cycles of one multiprocessor. They follow from an H100's published rates and have not been fitted to measurements.
constexpr double kMma = 1.6;              // one mma.sync
constexpr double kMatrixLoad = 4;         // 512 bytes from shared memory
constexpr double kCopiedByte = 1.0 / 24;  // between the second-level cache and shared memory, 16 bytes at a time
constexpr double kGatheredElement = 0.25;
constexpr double kFma = 1.0 / 80;
constexpr double kBlockStart = 300;

constexpr int64_t kMostPartialBytes = 64 << 20;

const Kernel& find_kernel(const char* setting, const char* name) {
  for (const Kernel& kernel : kKernels) {
    if (strcasecmp(kernel.name, name) == 0) return kernel;
  }
  fail(BS_INVALID_ARGUMENT, setting, " is \"", name, "\", but the kernels are: ", kernel_names());
}

std::atomic<const Kernel*> forced{nullptr};

}  // namespace

class Chooser {
 public:
  Chooser(const bs_plan& plan, const Problem& call, const bs_cuda_device& device)
      : plan_(plan),
        call_(call),
        device_(device),
        grid_(plan.channel_grid(call.pass)),
        image_(plan.image_grid(call.pass)),
        halo_(make_halo(image_)),
        element_(element_bytes(call.dtype)),
        taps_(image_.taps()),
        phases_(int64_t{image_.axes[0].result_step} * image_.axes[1].result_step * image_.axes[2].result_step),
        tiles_(ceil_div(call.batch, image_.axes[0].tile_samples) * image_.tiles.size),
        positions_(image_.axes[0].tile_samples * image_.axes[0].tile_length * image_.axes[1].tile_length *
                   image_.axes[2].tile_length) {}

  Choice best(bool allow_tf32, const Kernel* only) const {
    Choice best = fma();
    if (only == kKernels) return best;
    const char* obstacle = device_.architecture < 80                  ? "it needs sm_80"
                           : call_.dtype == BS_FLOAT64                ? "it has no float64"
                           : call_.dtype == BS_FLOAT32 && !allow_tf32 ? "tf32 is turned off"
                                                                      : nullptr;
    for (const Kernel& kernel : kKernels) {
      if (obstacle || !halo_ || kernel.shape < 0 || (only && only != &kernel)) continue;
      const auto cells = plan_.channels->cache.get<CellTiling>(
          {grid_.forward, int(kernel.order), kernel.shape}, *plan_.channels, grid_.forward, kernel.order, kernel.shape);
      if (int64_t{cells->first_cells.back()} * cells->cell_entries() > kMaxIndex / taps_) continue;
      for (int32_t octets : {16, 8, 4, 2}) {
        const Choice choice = mma(kernel, cells, octets);
        if (choice.cycles < (only && !best.uses_tensor_cores() ? INFINITY : best.cycles)) best = choice;
      }
    }
    if (only && best.kernel != only) {
      fail(BS_UNAVAILABLE, "the forced kernel ", only->name, " cannot run this call: ",
           obstacle ? obstacle : "its halo does not fit shared memory, or its cells exceed 2^31 weights");
    }
    return best;
  }

 private:
  Choice start(const Kernel& kernel) const {
    Choice choice;
    choice.kernel = &kernel;
    choice.pass = call_.pass;
    return choice;
  }

  // Enough shares of the tiles to fill the device once, within a bound on their partial sums.
  void share_tiles(Choice& choice, int64_t blocks_in_share, int64_t resident) const {
    const int64_t share_bytes = choice.partial_count * std::max<int64_t>(element_, 4);
    const int64_t wanted =
        std::min(resident * device_.multiprocessors / blocks_in_share, kMostPartialBytes / share_bytes);
    choice.tiles_in_all = tiles_;
    choice.tiles_in_share = ceil_div(tiles_, std::max<int64_t>(wanted, 1));
    const int64_t shares = ceil_div(tiles_, choice.tiles_in_share);
    choice.blocks = shares * blocks_in_share;
    choice.scratch_bytes = kScratchAlignment + shares * share_bytes;
    choice.bytes += 2.0 * shares * share_bytes + plan_.weight_count() * element_;
    choice.cycles += 2.0 * shares * share_bytes * kCopiedByte;
  }

  // From the cycles of all blocks to those of the call. Few warps on a multiprocessor hide latency less well.
  void finish(Choice& choice, int64_t resident, int64_t warps) const {
    const double on_each = std::ceil(double(choice.blocks) / device_.multiprocessors);
    const double running = std::min<double>(resident, on_each);
    choice.cycles =
        (choice.cycles / choice.blocks + kBlockStart) * on_each * (1 + 0.3 / running + 2 / (running * warps));
  }

  Choice fma() const {
    Choice choice = start(kKernels[0]);
    double feeds = 0, products = 0;
    for (const Item& item : grid_.items) {
      choice.lanes = std::max<int32_t>(choice.lanes, item.lanes);
      feeds += item.feed_count;
      products += double(item.feed_count) * std::max<int>(item.lanes, 4);
    }
    const double gathered = tiles_ * (feeds * taps_ + double(grid_.result_channels) * phases_) * positions_;
    choice.flops = 2.0 * tiles_ * products * taps_ * kTilePositions;
    choice.bytes = gathered * element_;
    choice.cycles = choice.flops / 2 * kFma + gathered * kGatheredElement;
    constexpr int64_t kResident = 4;
    if (call_.pass == BS_UPDAT) {
      for (const UpdatItem& span : plan_.channels->updat) {
        choice.chunks = std::max<int64_t>(choice.chunks, ceil_div(span.feed_count * taps_, kFmaSteps));
        choice.bytes += double(tiles_) * (ceil_div(span.feed_count * taps_, kFmaSteps) - (span.first_feed == 0)) *
                        grid_.items[span.item].result_count * positions_ * element_;
      }
      choice.partial_count = plan_.weight_count();
      share_tiles(choice, plan_.channels->updat.size * choice.chunks, 2 * kResident);
    } else {
      choice.blocks = tiles_ * phases_ * grid_.items.size;
      choice.bytes += double(tiles_) * plan_.weight_count() * element_;
    }
    finish(choice, kResident, kFmaThreads / kWarpSize);
    return choice;
  }

  // The bytes and cycles of moving an octet in `rows` rows of every tile.
  void add_traffic(Choice& choice, const Octet& octet, int64_t channels, double rows) const {
    if (octet.used == 0) return;
    const bool is_copied = call_.layout == BS_CHANNELS_LAST && channels * element_ % 16 == 0 && octet.start >= 0;
    choice.bytes += 8 * rows * tiles_ * element_;
    choice.cycles += 8 * rows * tiles_ * (is_copied ? element_ * kCopiedByte : kGatheredElement);
  }

  void add_products(Choice& choice, double chunks, double other_loads) const {
    const int octets = choice.cells->shape.octets;
    const double steps = std::ceil(positions_ / 16.0) * tiles_;
    choice.flops += steps * chunks * octets * 2 * 16 * 8 * (16 / element_);
    choice.cycles += steps * std::max(chunks / 2 * octets * kMma, (chunks / 2 + other_loads) * kMatrixLoad);
  }

  Choice mma(const Kernel& kernel, const std::shared_ptr<const CellTiling>& cells, int32_t octets) const {
    Choice choice = start(kernel);
    const MmaShape shape = cells->shape;
    int32_t most_sources = 0;
    for (const Panel& panel : cells->panels) most_sources = std::max(most_sources, panel.source_count);
    choice.cells = cells;
    choice.staging = make_staging(*halo_, image_, call_, shape, octets, most_sources);
    if (choice.staging.shared_bytes > device_.shared_bytes) {
      choice.cycles = INFINITY;
      return choice;
    }
    // The driver keeps 1 KiB for each block. Registers allow what the kernels' launch bounds ask for.
    const int64_t by_memory = (device_.shared_bytes + 1024) / (choice.staging.shared_bytes + 1024);
    const int64_t entries = int64_t{cells->first_cells.back()} * cells->cell_entries() * taps_;
    if (call_.pass == BS_UPDAT) {
      const int64_t resident = std::min<int64_t>(by_memory, shape.correlate_blocks);
      add_jobs(choice, octets);
      choice.partial_count = entries;
      share_tiles(choice, choice.jobs->jobs.size(), resident);
      finish(choice, resident, kJobWarps);
    } else {
      add_panels(choice, octets, entries * element_);
      finish(choice, std::min<int64_t>(by_memory, shape.convolve_blocks), shape.strips);
    }
    return choice;
  }

  void add_panels(Choice& choice, int32_t octets, int64_t packed_bytes) const {
    const CellTiling& cells = *choice.cells;
    for (const Octet& octet : cells.sources) add_traffic(choice, octet, grid_.source_channels, phases_ * halo_->slots);
    for (const Octet& octet : cells.results) add_traffic(choice, octet, grid_.result_channels, phases_ * positions_);
    add_products(choice, double(cells.first_cells.back()) * taps_ * element_ / 2, 0);
    // Each stage waits at a barrier, and one narrower than a cache line uses only part of what it fetches.
    for (const Panel& panel : cells.panels)
      choice.cycles += 100.0 * tiles_ * phases_ * ceil_div(panel.source_count, octets);
    choice.bytes += (tiles_ + 1.0) * packed_bytes + plan_.weight_count() * element_;
    choice.cycles += tiles_ * (packed_bytes * kCopiedByte / 2);  // blocks on one multiprocessor share some in its cache
    choice.blocks = tiles_ * phases_ * cells.panels.size();
    choice.scratch_bytes = kScratchAlignment + packed_bytes;
  }

  void add_jobs(Choice& choice, int32_t octets) const {
    const CellTiling& cells = *choice.cells;
    const MmaShape shape = cells.shape;
    choice.jobs = std::make_shared<const JobList>(cells, taps_, octets);
    for (const Job& job : choice.jobs->jobs) {
      for (const Octet& octet : table_of(cells.sources).slice(job.first_source, job.source_count)) {
        add_traffic(choice, octet, grid_.source_channels, halo_->slots);
      }
      for (int row = 0; row < shape.strips * shape.octets; ++row) {
        if (!(job.strips >> row / shape.octets & 1)) continue;
        add_traffic(choice, cells.results[job.panel * shape.strips * shape.octets + row], grid_.result_channels,
                    positions_);
      }
    }
    for (const WarpJob& job : choice.jobs->warp_jobs) {
      if (job.slice_count == 0) continue;
      add_products(choice, round_up(job.slice_count, 2) * element_ / 2, shape.octets * element_ / 4.0);
    }
  }

  const bs_plan& plan_;
  const Problem& call_;
  const bs_cuda_device& device_;
  const ChannelGrid& grid_;
  const ImageGrid& image_;
  const std::optional<Halo> halo_;
  const int64_t element_, taps_, phases_, tiles_, positions_;
};

Choice::Choice(const bs_plan& plan, const Problem& call, const bs_cuda_device& device, bool allow_tf32,
               const Kernel* only)
    : Choice(Chooser(plan, call, device).best(allow_tf32, only)) {}

std::string Choice::explain() const {
  std::string text = join(pass_name(pass), " on ", kernel->name, ": ", blocks, " blocks");
  if (uses_tensor_cores()) {
    text += join(" over ", cells->first_cells.back(), " cells in ", cells->panels.size(), " panels, staging ",
                 8 * staging.octets, " channels of ", staging.halo.slots, " positions in ", staging.shared_bytes,
                 " bytes of shared memory");
  } else {
    text += join(" of up to ", lanes, " lanes");
  }
  if (pass == BS_UPDAT) text += join("; ", ceil_div(tiles_in_all, tiles_in_share), " partial sums");
  return text + join("; ", scratch_bytes, " bytes of scratch");
}

void check_description(const bs_plan& plan, const Problem& call, const bs_cuda_device& device) {
  plan.check(call);
  require_range("batch", call.batch, 1, INT64_MAX);
  require_range("multiprocessors", device.multiprocessors, 1, 4096);
  require_range("shared_bytes", device.shared_bytes, 64 << 10, 16 << 20);
}

const std::string& kernel_names() {
  static const std::string& names = *new std::string([] {
    std::string text;
    for (const Kernel& kernel : kKernels) text += (text.empty() ? "" : " ") + std::string(kernel.name);
    return text;
  }());
  return names;
}

const Kernel* forced_kernel() {
  if (const Kernel* kernel = forced.load()) return kernel;
  static const char* const setting = std::getenv("BLOCKSPARSE_CUDA_KERNEL");
  static const Kernel* const preferred =
      setting && *setting ? &find_kernel("BLOCKSPARSE_CUDA_KERNEL", setting) : nullptr;
  return preferred;
}

void force_kernel(const char* name) { forced = name ? &find_kernel("the kernel", name) : nullptr; }

}  // namespace blocksparse::cuda
