#include "gpu/cuda/persistent/convolve_choice.h"

#include <algorithm>
#include <set>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cuda::persistent {
namespace {

// Enough to cover the latency of memory, and nearly enough. More would only shrink the first-level cache.
constexpr int64_t kBytesInFlight = 64 << 10, kFewestBytesInFlight = 24 << 10;
constexpr double kFragmentBytes = 16 * 8 * 2;

// What is left to the first-level cache, which serves the weights. Shared memory takes its part in steps.
double cache_bytes_beside(const bs_cuda_device& device, int32_t shared_bytes) {
  const int32_t whole = device.shared_bytes + (29 << 10), taken = shared_bytes + (1 << 10);
  return whole - std::min<int64_t>(round_up(taken - (4 << 10), 32 << 10) + (4 << 10), whole - (28 << 10));
}

double shared_cycles(const Work& work, const ConvolveShape& shape) {
  return (shape.rows * work.steps + work.halo_rows) * kMatrixLoadCycles + 2 * work.fragments + work.steps +
         work.tasks * (4 + shape.rows * shape.groups * 4);
}

double tensor_cycles(const Work& work, const ConvolveShape& shape) {
  return shape.rows * work.fragments * kMmaCycles * kSchedulers;
}

// Of one warp alone, which waits between steps.
double warp_cycles(const Work& work, const ConvolveShape& shape) {
  return std::max(tensor_cycles(work, shape), 2.5 * shared_cycles(work, shape)) + 100 * work.steps +
         work.tasks * (300 + 25 * shape.rows * shape.groups);
}

// The numbers of strips in a panel that are worth estimating.
std::vector<int32_t> panel_sizes(int32_t strips) {
  std::vector<int32_t> sizes;
  for (int32_t size = 1; size <= std::min(strips, 256); ++size) {
    const int64_t panels = ceil_div(strips, size);
    const bool is_even = ceil_div(strips, panels) == size, fills_tensor_cores = size <= 12 && size % 4 == 0;
    if (fills_tensor_cores || (is_even && (size <= 16 || panels <= 4))) sizes.push_back(size);
  }
  return sizes;
}

std::vector<Sectors> sectors_of_strips(const StepList& list) {
  std::vector<Sectors> all;
  for (int32_t strip = 0; strip < list.strip_count; ++strip) {
    Sectors& own = all.emplace_back();
    for (int32_t phase = 0; phase < list.phase_count; ++phase) {
      for (const PlannedStep& step : list.of(strip, phase)) {
        for (const Half& half : step.halves) {
          if (own.empty() || own.back() != sector_of(half)) own.push_back(sector_of(half));
        }
      }
    }
    std::sort(own.begin(), own.end());
    own.erase(std::unique(own.begin(), own.end()), own.end());
  }
  return all;
}

StripPanel measure(const StepList& list, Panel gathered) {
  StripPanel panel{std::move(gathered), {}, {}};
  for (const int32_t strip : panel.members) {
    for (int32_t phase = 0; phase < list.phase_count; ++phase) {
      Work& work = panel.tasks.emplace_back(Work{1});
      for (const PlannedStep& step : list.of(strip, phase)) {
        work += {0, 1, double(step.shape.fragments()), step.shape.height - 1.0};
        if (const int32_t low = sector_of(step.halves[0]), high = sector_of(step.halves[1]);
            high - low > panel.widest_step) {
          panel.widest_step = std::max(panel.widest_step, panel.place_of(high) - panel.place_of(low));
        }
      }
      panel.all += work;
    }
  }
  return panel;
}

std::vector<ConvolveCandidate::Busiest> busiest_of(const std::vector<StripPanel>& panels, int32_t column_groups,
                                                   int32_t warps) {
  std::vector<ConvolveCandidate::Busiest> all;
  for (const StripPanel& panel : panels) {
    std::vector<Work> of_warps(warps), of_schedulers(kSchedulers);
    const std::vector<int32_t> dealt = panel.deal(column_groups, warps);
    for (size_t task = 0; task < dealt.size(); ++task) {
      of_warps[dealt[task]] += panel.tasks[task / column_groups];
      of_schedulers[dealt[task] % kSchedulers] += panel.tasks[task / column_groups];
    }
    const auto heaviest = [](const std::vector<Work>& works) {
      return *std::max_element(works.begin(), works.end(), [](auto& a, auto& b) { return a.weight() < b.weight(); });
    };
    all.push_back({heaviest(of_schedulers), heaviest(of_warps)});
  }
  return all;
}

}  // namespace

std::vector<int32_t> StripPanel::deal(int32_t column_groups, int32_t warps) const {
  std::vector<double> costs;
  for (const Work& task : tasks) costs.insert(costs.end(), column_groups, task.weight());
  return deal_tasks(costs, warps);
}

bool ConvolveCandidate::estimate(const std::vector<Busiest>& busiest, bool keeps_weights) {
  const ConvolveShape& shape = kConvolveShapes[shape_index];
  int64_t held = 1, most_boxes = 1;  // at once, and in a panel
  for (const StripPanel& panel : *panels) {
    const int64_t boxes = ceil_div(panel.sectors.size(), sectors_in_box());
    const bool streams = int64_t(panel.tasks.size()) * tile.column_groups <= grid.warps;
    held = std::max(held, streams ? std::min(ceil_div(panel.widest_step, sectors_in_box()) + 1, boxes) : boxes);
    most_boxes = std::max(most_boxes, boxes);
  }
  const int64_t box_bytes = int64_t{tile.source_pixels} * pixel_bytes();
  const int64_t wanted = keeps_weights ? held + ceil_div(kFewestBytesInFlight, box_bytes)
                                       : std::max(2 * most_boxes, held + ceil_div(kBytesInFlight, box_bytes));
  if (most_boxes > UINT16_MAX || !make_ring(box_bytes, held, std::min(wanted, tile.count * most_boxes))) return false;

  const double turns = std::ceil(double(tile.count) * panels->size() / request.device.multiprocessors);
  const double room = 0.8 * cache_bytes_beside(request.device, grid.shared_bytes);
  const double in_flight = std::min<double>((stages - held + 0.5) * box_bytes, kBytesInFlight);
  const double exposed = std::max(0.0, std::min(2.0 * held, held + 2.0 * most_boxes / 3) - stages) / held;
  std::vector<double> cycles_of_tile;
  double longest = 0;
  bytes = 0;
  for (const StripPanel& panel : *panels) {
    const Busiest& most = busiest[&panel - panels->data()];
    const Copying copies = copying(panel.sectors.size(), tile.source_pixels, tile.copied_pixels, 1);
    const double packed = panel.all.fragments * kFragmentBytes;
    const double loaded = panel.sectors.size() * tile.read_sources * 2 * kSectorChannels;
    const double stored = panel.members.size() * tile.real_results * shape.groups * 16;
    const double moved = loaded + stored + packed * (packed < room ? 1 / turns : std::sqrt(tile.column_groups));
    const double shared = shared_cycles(panel.all, shape) * tile.column_groups + copies.shared_cycles;
    const double compute = soft_max(soft_max(tensor_cycles(most.scheduler, shape), shared),
                                    std::max(warp_cycles(most.warp, shape), copies.warp_cycles));
    const double traffic = std::max(cache_cycles(moved), loaded / in_flight * kLatencyCycles);
    cycles_of_tile.push_back(soft_max(compute, traffic) + exposed * (cache_cycles(loaded) + kLatencyCycles));
    longest = std::max(longest, compute);
    bytes += tile.count * (loaded + stored + packed * tile.column_groups);
  }
  const double first_load = tile.read_sources * pixel_bytes() * held * kMemoryByteCycles;
  cycles =
      2 * kLaunchCycles + soft_max(share_blocks(cycles_of_tile) + first_load, memory_cycles(request) + longest / 2);
  scratch_bytes = kScratchAlignment + steps->fragment_count * kFragmentBytes;
  return true;
}

Candidates convolve_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil) {
  const auto matrix = BsrMatrix::of(*request.plan.channels, request.problem.pass == BS_FPROP, ChannelOrder::kNatural);
  std::map<int, std::vector<Tile>> tiles;
  for (const ConvolveShape& shape : kConvolveShapes) {
    if (!tiles.count(shape.rows)) tiles[shape.rows] = Tile::promising(*stencil, shape.rows);
  }
  Shortlist shortlist;
  const bool has_stacks = stencil->stacks(kTallestStack).size() < stencil->stacks(1).size();
  for (const auto& kind_of_step : {std::pair{2, kTallestStack}, {4, 1}, {4, kTallestStack}}) {
    const auto [groups, tallest] = kind_of_step;
    if (groups == 4 && tallest > 1 && !has_stacks) continue;
    const auto list = std::make_shared<const StepList>(matrix, *stencil, groups, tallest, true);
    const std::vector<Sectors> sectors = sectors_of_strips(*list);
    for (const int32_t strips : panel_sizes(list->strip_count)) {
      if (size_t(ceil_div(list->strip_count, strips)) > most_panels(request)) continue;
      const auto panels = std::make_shared<std::vector<StripPanel>>();
      for (Panel& panel : gather_panels(sectors, strips)) panels->push_back(measure(*list, std::move(panel)));
      std::map<std::pair<int32_t, int32_t>, std::vector<ConvolveCandidate::Busiest>> deals;

      const auto consider = [&](int shape, const Tile& tile, int32_t warps) {
        for (const int32_t box_channels : kBoxChannels) {
          ConvolveCandidate candidate(request, stencil, list, tile, box_channels);
          const int64_t shelf = (shape * 128 + box_channels) * 4 + (warps - 1) / kSchedulers;
          if (!shortlist.admits(least_cycles(request, candidate.flops), shelf)) continue;
          auto& busiest = deals[{tile.column_groups, warps}];
          if (busiest.empty()) busiest = busiest_of(*panels, tile.column_groups, warps);
          candidate.kind = candidate.shape_index = shape, candidate.panels = panels, candidate.grid.warps = warps;
          if (!candidate.estimate(busiest, false)) continue;
          // A shorter ring may leave the cache room for the weights.
          const double with_long_ring = candidate.cycles;
          shortlist.consider(candidate, shelf);
          if (candidate.estimate(busiest, true) && candidate.cycles < with_long_ring)
            shortlist.consider(candidate, shelf);
        }
      };
      for (const ConvolveShape& shape : kConvolveShapes) {
        if (shape.groups != groups || shape.tallest_stack != tallest) continue;
        for (const Tile& tile : tiles[shape.rows]) {
          const int32_t most = std::min(strips * list->phase_count * tile.column_groups, shape.most_warps);
          for (const int32_t warps : std::set{std::min(most, 8), most}) {
            consider(&shape - kConvolveShapes, tile, warps);
          }
        }
      }
    }
  }
  return shortlist.all();
}

}  // namespace blocksparse::cuda::persistent
