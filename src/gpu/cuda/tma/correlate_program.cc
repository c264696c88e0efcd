// Plans the filter gradient: cuts the steps into jobs, and gathers jobs that read the same boxes into panels.
#include <algorithm>
#include <cmath>
#include <set>

#include "core/arithmetic.h"
#include "gpu/cuda/tma/choose.h"

namespace blocksparse::cuda::tma {
namespace {

constexpr int32_t kRowCounts[] = {2, 4, 7, 8, 14, 16};
constexpr int64_t kBytesInFlight = 128 << 10;
constexpr int64_t kFragmentBytes = 16 * 8 * sizeof(float);

struct PlannedJob {
  int32_t channel;  // the first of its results
  std::vector<const PlannedStep*> steps;

  const StepShape& shape() const { return steps[0]->shape; }
  int32_t first_source() const { return steps[0]->halves[0].column * 8; }
};
using Jobs = std::vector<PlannedJob>;

// Strip by strip.
Jobs cut_into_jobs(const StepList& list) {
  Jobs jobs;
  for (int32_t strip = 0; strip < list.strip_count; ++strip) {
    std::map<int, std::vector<const PlannedStep*>> by_shape;
    for (const PlannedStep& step : list.of(strip, 0)) by_shape[step.shape.number()].push_back(&step);
    for (const auto& [number, steps] : by_shape) {
      const StepShape& shape = steps[0]->shape;
      auto first = steps.begin();
      for (int64_t parts = ceil_div(steps.size(), most_job_steps(shape.height, shape.groups)); parts > 0; --parts) {
        const auto end = first + ceil_div(steps.end() - first, parts);
        jobs.push_back({(strip * list.groups + shape.first_group) * 8, {std::exchange(first, end), end}});
      }
    }
  }
  return jobs;
}

// Neighbours in z-order share both kinds of boxes, which pays unless the map is very sparse.
Jobs in_z_order(Jobs jobs) {
  const auto rank = [](const PlannedJob& job) {
    uint64_t bits = 0;
    for (int bit = 24; bit >= 6; --bit)
      bits = bits << 2 | (job.channel >> bit & 1) << 1 | (job.first_source() >> bit & 1);
    return bits;
  };
  std::stable_sort(jobs.begin(), jobs.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
  return jobs;
}

// Runs of consecutive jobs, and the boxes that each run reads.
struct Panels {
  struct Panel {
    Table<PlannedJob> jobs;
    std::vector<int32_t> sources, gradients;  // the first channels of its boxes, ascending
    double fragments = 0, steps = 0, halo_rows = 0, groups = 0;
  };

  Panels(std::shared_ptr<const Jobs> in_order, int32_t jobs_in_panel, int32_t box_channels)
      : jobs(std::move(in_order)), most_jobs(jobs_in_panel) {
    for (int64_t first = 0; first < int64_t(jobs->size()); first += most_jobs) {
      Panel panel{table_of(*jobs).slice(first, std::min<int64_t>(most_jobs, jobs->size() - first)), {}, {}};
      const auto add = [&](std::vector<int32_t>& boxes, int32_t channel) {
        const auto place = std::lower_bound(boxes.begin(), boxes.end(), channel & -box_channels);
        if (place == boxes.end() || *place != (channel & -box_channels)) boxes.insert(place, channel & -box_channels);
      };
      for (const PlannedJob& job : panel.jobs) {
        add(panel.gradients, job.channel);
        for (const PlannedStep* step : job.steps) {
          for (const Half& half : step->halves) add(panel.sources, half.column * 8);
        }
        const double steps = job.steps.size();
        panel.steps += steps, panel.groups += job.shape().groups;
        panel.fragments += steps * job.shape().fragments(), panel.halo_rows += steps * (job.shape().height - 1);
        if (steps * job.shape().fragments() > longest_fragments) longest_fragments = steps * job.shape().fragments();
        longest_steps = std::max(longest_steps, steps);
      }
      box_counts.emplace(panel.sources.size(), panel.gradients.size());
      source_boxes += panel.sources.size(), gradient_boxes += panel.gradients.size();
      if (all.empty() || panel.fragments > all[busiest].fragments) busiest = all.size();
      all.push_back(std::move(panel));
    }
  }

  std::shared_ptr<const Jobs> jobs;
  int32_t most_jobs;
  std::vector<Panel> all;
  std::set<std::pair<int64_t, int64_t>> box_counts;  // of sources and of gradients, that some panel has
  size_t busiest = 0;
  double source_boxes = 0, gradient_boxes = 0, longest_fragments = 0, longest_steps = 0;
};

class CorrelateCandidate final : public TmaCandidate {
 public:
  using TmaCandidate::TmaCandidate;

  // False if it does not fit.
  bool estimate() {
    panels = cut->all.size();
    const int32_t rounds = ceil_div(tile.column_groups, kCorrelateWarps / cut->most_jobs);
    replicas = ceil_div(tile.column_groups, rounds);
    grid.warps = cut->most_jobs * replicas;
    const int64_t turns = ceil_div(tile.count, std::max(request.device.multiprocessors / panels, 1));
    splits = ceil_div(tile.count, turns);
    grid.blocks = panels * splits;
    int64_t pixels = 0;
    for (const auto& [sources, gradients] : cut->box_counts) {
      pixels = std::max(pixels, sources * tile.source_pixels() + gradients * tile.result_pixels());
    }
    const int64_t in_stage = pixels * pixel_bytes();
    if (!make_ring(in_stage, 1, std::min(turns, 1 + ceil_div(kBytesInFlight, in_stage)))) return false;

    const Panels::Panel& panel = cut->all[cut->busiest];
    const double products = tile.rows * panel.fragments * kMmaCycles;
    const double loads =
        ((tile.rows * panel.steps + panel.halo_rows) * tile.bank_conflicts + tile.rows * panel.groups / 2) *
        kMatrixLoadCycles;
    const double in_warp = 200 + (tile.rows + panel.halo_rows / panel.steps) *
                                     (70 + std::max(4 * kMmaCycles * cut->longest_fragments, 35 * cut->longest_steps));
    const double compute =
        soft_max((std::max(products, loads) + 0.3 * std::min(products, loads)) * tile.column_groups, in_warp * rounds);
    const double loaded =
        (cut->source_boxes * tile.loaded_pixels() + cut->gradient_boxes * Tile::volume(tile.lengths)) * pixel_bytes();
    const double load_cycles = (loaded / panels + in_stage) / 2 * kCacheByteCycles * (1 + 8.0 / box_channels);
    const double unit = stages == 1 ? compute + load_cycles + 1500
                                    : soft_max(soft_max(compute, load_cycles), (compute + load_cycles + 1500) / stages);
    const double partial_bytes = double(splits) * replicas * steps->fragment_count * kFragmentBytes;
    const double waves = ceil_div(grid.blocks, request.device.multiprocessors);
    cycles = 2 * kLaunchCycles + in_stage * kMemoryByteCycles + soft_max(waves * turns * unit, memory_cycles()) +
             3 * partial_bytes * kCacheByteCycles / request.device.multiprocessors;
    bytes = tile.count * loaded + 2 * partial_bytes;
    scratch_bytes = kScratchAlignment + partial_bytes;
    return true;
  }

  std::string explain() const override {
    return explain_with(join("strips of ", 8 * steps->groups, " results; ", splits * replicas, " partial sums",
                             is_in_z_order ? "; jobs in z-order" : ""));
  }
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  std::shared_ptr<const Panels> cut;
  int32_t replicas = 0, splits = 0;
  bool is_in_z_order = false;
};

struct Program {
  explicit Program(const CorrelateCandidate& of) {
    const int32_t columns = of.box_channels / 8;  // the units of an offset in a pixel
    for (const Panels::Panel& panel : of.cut->all) {
      std::vector<StageBox>& own = boxes.emplace_back();
      int32_t pixels = 0;
      for (const bool is_gradient : {false, true}) {
        for (const int32_t channel : is_gradient ? panel.gradients : panel.sources) {
          own.push_back({channel, uint16_t(pixels * columns), is_gradient});
          pixels += is_gradient ? of.tile.result_pixels() : of.tile.source_pixels();
        }
      }
      const auto offset_of = [&](int32_t channel, bool is_gradient) {
        const auto holds = [&](const StageBox& box) {
          return box.is_gradient == is_gradient && box.channel == (channel & -of.box_channels);
        };
        return std::find_if(own.begin(), own.end(), holds)->offset + channel / 8 % columns;
      };

      for (const PlannedJob& planned : panel.jobs) {
        const StepShape shape{planned.shape().height, 0, planned.shape().groups, false};
        Job job{
            int32_t(fragments.size()), uint8_t(shape.number()), 0, 0, uint16_t(offset_of(planned.channel, true)), {}};
        for (const PlannedStep* step : planned.steps) {
          for (int index = 0; index < 2; ++index) {
            const Half& half = step->halves[index];
            job.source_offsets[index][job.step_count] =
                offset_of(half.column * 8, false) + of.tile.pixel_of(of.steps->stacks[half.stack]) * columns;
          }
          of.steps->append_fragments(*step, fragments);
          ++job.step_count;
        }
        for (; job.replica < of.replicas; ++job.replica) jobs.push_back(job);
      }
      jobs.resize(boxes.size() * of.grid.warps);
    }
  }

  std::vector<std::vector<StageBox>> boxes;
  std::vector<Job> jobs;
  std::vector<Fragment> fragments;
};

class CorrelateSchedule final : public Schedule {
 public:
  CorrelateSchedule(const CorrelateCandidate& of, const Program& program, const bs_cuda_context& context)
      : facts_(device_facts()),
        dtype_(of.request.problem.dtype),
        partial_count_(of.splits * of.replicas),
        grid_(of.grid),
        scratch_bytes_(of.scratch_bytes),
        cleared_bytes_(of.stencil->has_dead_taps ? 2 * of.request.plan.weight_count() : 0),
        boxes_(context, side_by_side(program.boxes, StageBox{-1, 0, false}, pass_.boxes_pitch)),
        jobs_(context, program.jobs),
        columns_(context, of.tile.columns(*of.stencil)),
        fragments_(of, context, program.fragments) {
    const Stencil& stencil = *of.stencil;
    const Tile& tile = of.tile;
    const Sizes& sizes = of.request.plan.channels->sizes;
    sources_ = tile.source_boxes(stencil, sizes.in_channels, of.box_channels);
    gradients_ = {sizes.out_channels, of.box_channels, {}, {}, {1, 1, 1, 1}};
    for (int axis = 0; axis < kAxes; ++axis) {
      gradients_.sizes[axis] = stencil.axes[axis].result_size;
      gradients_.lengths[axis] = tile.lengths[axis];
    }
    pass_.units = tile.units(stencil, of.panels);
    pass_.segments = tile.segments(stencil, of.pixel_bytes());
    pass_.ring = of.ring();
    pass_.source_box_bytes = tile.loaded_pixels() * of.pixel_bytes();
    pass_.gradient_box_bytes = Tile::volume(tile.lengths) * of.pixel_bytes();
    pass_.pixel_bytes = of.pixel_bytes();
    pass_.source_row_bytes = Tile::index_in(tile.box_lengths, tile.next_row) * of.pixel_bytes();
    pass_.gradient_row_bytes = Tile::index_in(tile.lengths, tile.next_row) * of.pixel_bytes();
    pass_.rows = tile.rows;
    pass_.column_groups = tile.column_groups;
    pass_.replicas = of.replicas;
    pass_.boxes = boxes_.rows<StageBox>();
    pass_.jobs = jobs_.rows<Job>();
    pass_.columns = columns_.rows<Column>();
    pass_.fragment_count = program.fragments.size();
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const Tensors& tensors, void* stream) const override {
    Correlation pass = pass_;
    pass.partial_sums = reinterpret_cast<float*>(aligned(tensors.scratch));
    Queue queue = facts_.queue(stream);
    if (cleared_bytes_) zero_on(stream, tensors.result, cleared_bytes_);  // no fragment holds a tap that never lands
    correlate(queue, dtype_, grid_, pass, make_tensor_map(tensors.source, sources_),
              make_tensor_map(tensors.operand, gradients_));
    queue.starts_early = true;
    add_partial_sums(queue, dtype_, fragments_.table(), pass.partial_sums, partial_count_, tensors.result);
  }

 private:
  const DeviceFacts facts_;
  const int32_t dtype_, partial_count_;
  const Grid grid_;
  const size_t scratch_bytes_, cleared_bytes_;
  Correlation pass_{};
  Boxes sources_, gradients_;
  const Upload boxes_, jobs_, columns_;
  const DeviceFragments fragments_;
};

std::unique_ptr<const Schedule> CorrelateCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<CorrelateSchedule>(*this, Program(*this), context);
}

}  // namespace

Candidates correlate_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil) {
  if (stencil->phases.size() > 1) return {};  // the planner's forward tables have one
  const auto matrix = BsrMatrix::of(*request.plan.channels, true, ChannelOrder::kNatural);
  std::vector<Tile> tiles;
  for (const int32_t rows : kRowCounts) {
    for (const Tile& tile : Tile::promising(*stencil, rows)) tiles.push_back(tile);
  }
  Shortlist shortlist;
  for (const int groups : {2, 4}) {
    const auto list = std::make_shared<const StepList>(matrix, *stencil, groups, false);
    const auto by_strip = std::make_shared<const Jobs>(cut_into_jobs(*list));
    const auto in_z = std::make_shared<const Jobs>(in_z_order(*by_strip));
    for (const int32_t box_channels : kBoxChannels) {
      if (box_channels < 8 * groups) continue;
      for (int32_t jobs = 1; jobs <= std::min<int64_t>(kCorrelateWarps, by_strip->size()); ++jobs) {
        const auto plain = std::make_shared<const Panels>(by_strip, jobs, box_channels);
        const auto zigzag = std::make_shared<const Panels>(in_z, jobs, box_channels);
        const bool is_in_z_order =
            zigzag->source_boxes + zigzag->gradient_boxes < plain->source_boxes + plain->gradient_boxes;
        for (const Tile& tile : tiles) {
          CorrelateCandidate candidate(request, stencil, list, tile, box_channels);
          candidate.cut = is_in_z_order ? zigzag : plain;
          candidate.is_in_z_order = is_in_z_order;
          if (candidate.estimate())
            shortlist.consider(candidate,
                               ((groups * 128 + box_channels) * 8 + tile.rows / 4) * 2 + (candidate.grid.warps > 12));
        }
      }
    }
  }
  return shortlist.all();
}

}  // namespace blocksparse::cuda::tma
