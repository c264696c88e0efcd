#include "gpu/cuda/persistent/correlate_choice.h"

#include <algorithm>
#include <set>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cuda::persistent {
namespace {

constexpr int32_t kRowCounts[] = {2, 4, 7, 8, 14, 16};
constexpr int64_t kBytesInFlight = 128 << 10;
constexpr double kFragmentBytes = 16 * 8 * sizeof(float);

using Jobs = std::vector<PlannedJob>;

// In z-order, so that neighbours share both kinds of sectors. A job takes up to 1 / `parts` of a warp's registers.
Jobs cut_into_jobs(const StepList& list, int32_t parts) {
  Jobs jobs;
  for (int32_t strip = 0; strip < list.strip_count; ++strip) {
    std::map<int, std::vector<const PlannedStep*>> by_shape;
    for (const PlannedStep& step : list.of(strip, 0)) by_shape[step.shape.number()].push_back(&step);
    for (const auto& [number, steps] : by_shape) {
      const StepShape& shape = steps[0]->shape;
      const int64_t most_steps = ceil_div(most_job_steps(shape.height, shape.groups), parts);
      auto first = steps.begin();
      for (int64_t left = ceil_div(steps.size(), most_steps); left > 0; --left) {
        const auto end = first + ceil_div(steps.end() - first, left);
        jobs.push_back({(strip * list.groups + shape.first_group) * 8, {std::exchange(first, end), end}});
      }
    }
  }
  const auto rank = [](const PlannedJob& job) {
    const int32_t source = job.steps[0]->halves[0].column * 8;
    uint64_t bits = 0;
    for (int bit = 24; bit >= 4; --bit) bits = bits << 2 | (job.channel >> bit & 1) << 1 | (source >> bit & 1);
    return bits;
  };
  std::stable_sort(jobs.begin(), jobs.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
  return jobs;
}

std::vector<Sectors> sectors_of_jobs(const Request& request, const Jobs& jobs) {
  std::vector<Sectors> all;
  for (const PlannedJob& job : jobs) {
    std::set<int32_t> own;
    for (const PlannedStep* step : job.steps) {
      for (const Half& half : step->halves) own.insert(half.column * 8 / kSectorChannels);
    }
    const int32_t end = std::min(job.channel + 8 * job.shape().groups, request.plan.channels->sizes.out_channels);
    for (int32_t channel = job.channel; channel < end; channel += 8) {
      own.insert(first_gradient_sector(request) + channel / kSectorChannels);
    }
    all.emplace_back(own.begin(), own.end());
  }
  return all;
}

JobPanel measure(const Request& request, const Jobs& jobs, Panel gathered) {
  JobPanel panel{std::move(gathered)};
  panel.source_sectors = panel.place_of(first_gradient_sector(request));
  for (const int32_t member : panel.members) {
    const PlannedJob& job = jobs[member];
    const double steps = job.steps.size();
    panel.steps += steps, panel.groups += job.shape().groups;
    panel.fragments += job.fragments(), panel.halo_rows += steps * (job.shape().height - 1);
    panel.longest_fragments = std::max<double>(panel.longest_fragments, job.fragments());
    panel.longest_steps = std::max(panel.longest_steps, steps);
  }
  return panel;
}

std::vector<double> busiest_of(const std::vector<JobPanel>& panels, const Jobs& jobs, int32_t replicas, int32_t warps) {
  std::vector<double> all;
  for (const JobPanel& panel : panels) {
    double fragments[kSchedulers] = {};
    const std::vector<int32_t> dealt = panel.deal(jobs, replicas, warps);
    for (size_t task = 0; task < dealt.size(); ++task) {
      fragments[dealt[task] % kSchedulers] += jobs[panel.members[task / replicas]].fragments();
    }
    all.push_back(*std::max_element(fragments, fragments + kSchedulers));
  }
  return all;
}

}  // namespace

std::vector<int32_t> JobPanel::deal(const Jobs& jobs, int32_t replicas, int32_t warps) const {
  std::vector<double> costs;
  for (const int32_t member : members) costs.insert(costs.end(), replicas, jobs[member].fragments());
  return deal_tasks(costs, warps);
}

bool CorrelateCandidate::estimate(const std::vector<double>& busiest) {
  int64_t pixels = 0;
  for (const JobPanel& panel : *panels) {
    const int64_t gradient_boxes = ceil_div(panel.sectors.size() - panel.source_sectors, sectors_in_box());
    pixels = std::max(pixels, ceil_div(panel.source_sectors, sectors_in_box()) * tile.source_pixels +
                                  gradient_boxes * tile.result_pixels());
  }
  const int64_t in_stage = pixels * pixel_bytes();
  if (!make_ring(in_stage, 1, std::min(tile.count, 1 + ceil_div(kBytesInFlight, in_stage)))) return false;

  const double rounds = ceil_div(tile.column_groups, replicas);
  std::vector<double> cycles_of_tile;
  bytes = 0;
  for (const JobPanel& panel : *panels) {
    const double gradient_sectors = panel.sectors.size() - panel.source_sectors;
    const Copying sources = copying(panel.source_sectors, tile.source_pixels, tile.copied_pixels, kBoxesCopiedTogether);
    const Copying gradients =
        copying(gradient_sectors, tile.result_pixels(), tile.result_pixels(), kBoxesCopiedTogether);
    const double tensor = tile.rows * busiest[&panel - panels->data()] * kMmaCycles * kSchedulers * rounds;
    const double shared =
        (tile.rows * (panel.steps + panel.groups / 2) + panel.halo_rows) * kMatrixLoadCycles * tile.column_groups +
        sources.shared_cycles + gradients.shared_cycles;
    const double in_row = 50 + std::max(kSchedulers * kMmaCycles * panel.longest_fragments, 35 * panel.longest_steps);
    const double in_warp = (150 + (tile.rows + panel.halo_rows / panel.steps) * in_row) * rounds;
    const double compute =
        soft_max(soft_max(tensor, shared), std::max(in_warp, sources.warp_cycles + gradients.warp_cycles));
    const double loaded =
        (panel.source_sectors * tile.read_sources + gradient_sectors * tile.real_results) * 2 * kSectorChannels;
    const double in_turn = compute + cache_cycles(loaded) + kLatencyCycles;
    cycles_of_tile.push_back(stages == 1 ? in_turn
                                         : std::max(soft_max(compute, cache_cycles(loaded)), in_turn / stages));
    bytes += tile.count * loaded;
  }
  const double walking = share_blocks(cycles_of_tile);
  double partial_bytes = 0;
  for (size_t panel = 0; panel < panels->size(); ++panel) {
    partial_bytes += blocks_of_panels[panel] * replicas * (*panels)[panel].fragments * kFragmentBytes;
  }
  cycles = 2 * kLaunchCycles + in_stage * kMemoryByteCycles / 2 + soft_max(walking, memory_cycles(request)) +
           2 * partial_bytes * kCacheByteCycles / request.device.multiprocessors;
  bytes += 2 * partial_bytes;
  scratch_bytes = kScratchAlignment + partial_bytes;
  return true;
}

std::string CorrelateCandidate::explain() const {
  return explain_with(join(jobs->size(), " jobs on strips of ", 8 * steps->groups, " results"));
}

Candidates correlate_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil) {
  if (stencil->phases.size() > 1) return {};  // the planner's forward tables have one
  const auto matrix = BsrMatrix::of(*request.plan.channels, true, ChannelOrder::kNatural);
  std::vector<Tile> tiles;
  for (const int32_t rows : kRowCounts) {
    for (const Tile& tile : Tile::promising(*stencil, rows)) tiles.push_back(tile);
  }
  Shortlist shortlist;
  for (const int groups : {2, 4}) {
    const auto list =
        std::make_shared<const StepList>(matrix, *stencil, groups, groups == 2 ? kTallestStack : 1, false);
    // Smaller jobs spread few weights over more warps, at no cost in partial sums.
    for (const int32_t parts : {1, 3}) {
      const auto jobs = std::make_shared<const Jobs>(cut_into_jobs(*list, parts));
      const std::vector<Sectors> sectors = sectors_of_jobs(request, *jobs);
      for (int32_t size = std::min<int64_t>(kCorrelateWarps, jobs->size()); size > 0; --size) {
        if (size_t(ceil_div(jobs->size(), size)) > most_panels(request) && (size < kCorrelateWarps || parts > 1)) break;
        const auto panels = std::make_shared<std::vector<JobPanel>>();
        for (Panel& panel : gather_panels(sectors, size)) panels->push_back(measure(request, *jobs, std::move(panel)));
        std::map<int32_t, std::vector<double>> deals;
        for (const Tile& tile : tiles) {
          const int32_t replicas = ceil_div(tile.column_groups, ceil_div(tile.column_groups, kCorrelateWarps / size));
          for (const int32_t box_channels : kBoxChannels) {
            CorrelateCandidate candidate(request, stencil, list, tile, box_channels);
            candidate.kind = (groups * 4 + parts) * 32 + tile.rows;
            const int64_t shelf = candidate.kind * 128 + box_channels;
            if (!shortlist.admits(least_cycles(request, candidate.flops), shelf)) continue;
            candidate.jobs = jobs, candidate.panels = panels;
            candidate.replicas = replicas, candidate.grid.warps = size * replicas;
            auto& busiest = deals[replicas];
            if (busiest.empty()) busiest = busiest_of(*panels, *jobs, replicas, candidate.grid.warps);
            if (candidate.estimate(busiest)) shortlist.consider(candidate, shelf);
          }
        }
      }
    }
  }
  return shortlist.all();
}

}  // namespace blocksparse::cuda::persistent
