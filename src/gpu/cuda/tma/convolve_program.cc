// Plans the forward pass and the input gradient: cuts the strips into panels, and deals each panel's tasks to the
// warps.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "gpu/cuda/common/packed_filter.h"
#include "gpu/cuda/tma/choose.h"

namespace blocksparse::cuda::tma {
namespace {

// Enough to cover the latency of memory. More would only shrink the first-level cache, which serves the weights.
constexpr int64_t kBytesInFlight = 64 << 10;

// What some tasks issue on one group of columns.
struct Work {
  void add(Table<PlannedStep> task) {
    ++tasks, steps += task.size;
    for (const PlannedStep& step : task) fragments += step.shape.fragments(), halo_rows += step.shape.height - 1;
  }

  // When all warps share the multiprocessor.
  double shared_cycles(const ConvolveShape& shape, double conflicts) const {
    const double products = product_cycles(shape), loads = load_cycles(shape, conflicts);
    return std::max(products, loads) + 0.3 * std::min(products, loads);
  }

  // For one warp alone, which has one tensor core and waits between steps.
  double warp_cycles(const ConvolveShape& shape, double conflicts) const {
    return std::max(4 * product_cycles(shape), 2.5 * load_cycles(shape, conflicts)) + 150 * steps +
           tasks * (500 + 25 * shape.rows * shape.groups);
  }

  double product_cycles(const ConvolveShape& shape) const { return shape.rows * fragments * kMmaCycles; }
  double load_cycles(const ConvolveShape& shape, double conflicts) const {
    return (shape.rows * steps + halo_rows) * kMatrixLoadCycles * conflicts + 2 * fragments +
           tasks * shape.rows * shape.groups * 12;
  }

  double tasks = 0, steps = 0, fragments = 0, halo_rows = 0;
};

int32_t box_of(const Half& half, int32_t box_channels) { return half.column * 8 / box_channels; }

// Runs of consecutive strips, and the boxes that each run reads.
struct Panels {
  Panels(const StepList& list, int32_t strips, int32_t box_channels) : strips_in_panel(strips) {
    for (int32_t first = 0; first < list.strip_count; first += strips) {
      const int32_t end = std::min(first + strips, list.strip_count);
      const int32_t first_step = list.starts[first * list.phase_count];
      const auto steps = table_of(list.steps).slice(first_step, list.starts[end * list.phase_count] - first_step);
      std::vector<int32_t>& own = boxes.emplace_back();
      for (const PlannedStep& step : steps) {
        for (const Half& half : step.halves) {
          if (own.empty() || own.back() != box_of(half, box_channels)) own.push_back(box_of(half, box_channels));
        }
      }
      std::sort(own.begin(), own.end());
      own.erase(std::unique(own.begin(), own.end()), own.end());
      double fragments = 0;
      for (const PlannedStep& step : steps) {
        fragments += step.shape.fragments();
        const int32_t low = box_of(step.halves[0], box_channels), high = box_of(step.halves[1], box_channels);
        if (high - low >= widest_step) widest_step = std::max(widest_step, place(own, high) - place(own, low) + 1);
      }
      box_count += own.size();
      most_boxes = std::max<int32_t>(most_boxes, own.size());
      most_fragments = std::max(most_fragments, fragments);
    }
  }

  static int32_t place(const std::vector<int32_t>& own, int32_t box) {
    return std::lower_bound(own.begin(), own.end(), box) - own.begin();
  }

  int32_t strips_in_panel;
  std::vector<std::vector<int32_t>> boxes;
  int32_t most_boxes = 0, widest_step = 1;  // in boxes
  double box_count = 0, most_fragments = 0;
};

class ConvolveCandidate final : public TmaCandidate {
 public:
  using TmaCandidate::TmaCandidate;

  // False if it does not fit.
  bool estimate(const Work& all, const Work& longest_task) {
    const ConvolveShape& shape = kConvolveShapes[shape_index];
    panels = cut->boxes.size();
    const int32_t tasks = cut->strips_in_panel * steps->phase_count * tile.column_groups;
    // A warp with one task reads the boxes once and in order, so any number can stream through the ring.
    const int64_t held = tasks <= grid.warps ? cut->widest_step : cut->most_boxes;
    const int64_t box_bytes = int64_t{tile.source_pixels()} * pixel_bytes(), units = tile.count * panels;
    grid.blocks = std::min<int64_t>(units, request.device.multiprocessors);
    // A block that keeps its panel finds the weights in its first-level cache.
    if (const int32_t whole = grid.blocks / panels * panels; whole >= 0.95 * grid.blocks) grid.blocks = whole;
    const int64_t turns = ceil_div(units, grid.blocks);
    const int64_t wanted = std::max<int64_t>(2 * cut->most_boxes, held + ceil_div(kBytesInFlight, box_bytes));
    if (!make_ring(box_bytes, std::max<int64_t>(held, 1), std::min(wanted, turns * cut->most_boxes))) return false;

    const double packed_bytes = steps->fragment_count * 256.0, cache_bytes = (250 << 10) - grid.shared_bytes;
    const bool stays_cached = packed_bytes / (grid.blocks % panels ? 1 : panels) < 0.7 * cache_bytes;
    const double loaded = cut->box_count * tile.loaded_pixels() * pixel_bytes() / panels;
    const double stored = all.tasks * Tile::volume(tile.lengths) * shape.groups * 16 / panels;
    const double weights = packed_bytes / panels * (stays_cached ? 1.0 / turns : std::sqrt(tile.column_groups));
    const double load_cycles = loaded * kCacheByteCycles * (1 + 8.0 / box_channels);

    const double share = double(tile.column_groups) / panels, conflicts = tile.bank_conflicts;
    const double uneven = turns > 1 && grid.blocks % panels ? 1 : cut->most_fragments * panels / all.fragments;
    const double in_warp = all.warp_cycles(shape, conflicts) / all.tasks * ceil_div(tasks, grid.warps);
    const double compute = std::max(uneven * soft_max(all.shared_cycles(shape, conflicts) * share, in_warp),
                                    longest_task.warp_cycles(shape, conflicts));
    const double exposed = std::max(0.0, std::min(2.0 * held, held + 2.0 * cut->most_boxes / 3) - stages) / held;
    const double unit =
        soft_max(compute, load_cycles + (stored + weights) * kCacheByteCycles) + exposed * (load_cycles + 1000);
    const double first_load = loaded * held / cut->most_boxes * kMemoryByteCycles;
    cycles = kLaunchCycles + soft_max(turns * unit + first_load, memory_cycles() + compute / 2);
    bytes = units * (loaded + stored + packed_bytes * share) + packed_bytes;
    scratch_bytes = kScratchAlignment + packed_bytes;
    return true;
  }

  std::string explain() const override { return explain_with(join("strips of ", 8 * steps->groups, " results")); }
  std::unique_ptr<const Schedule> schedule(const bs_cuda_context& context) const override;

  int shape_index = 0;
  std::shared_ptr<const Panels> cut;
};

struct Program {
  explicit Program(const ConvolveCandidate& candidate) : of(candidate), list(*candidate.steps) {
    for (const std::vector<int32_t>& own : of.cut->boxes) add_panel(own);
    steps.push_back({});  // a warp fetches one ahead
  }

  void add_panel(const std::vector<int32_t>& own) {
    struct Planned {
      Task task;
      int32_t first_box;
      double cycles;
    };
    std::vector<Planned> planned;
    const int32_t first_strip = boxes.size() * of.cut->strips_in_panel;
    for (int32_t strip = first_strip; strip < std::min(first_strip + of.cut->strips_in_panel, list.strip_count);
         ++strip) {
      for (int32_t phase = 0; phase < list.phase_count; ++phase) {
        const Table<PlannedStep> in_task = list.of(strip, phase);
        Task task{strip * list.groups * 8,
                  int32_t(steps.size()),
                  int32_t(fragments.size()),
                  0,
                  0,
                  uint8_t(in_task.size ? in_task[0].shape.fragments() : 0),
                  {}};
        std::copy_n(of.stencil->phases[phase].begin(), kAxes, task.phase);
        add_steps(in_task, own);
        Work work;
        work.add(in_task);
        for (; task.column_group < of.tile.column_groups; ++task.column_group) {
          planned.push_back({task, int32_t(in_task.size ? steps[task.first_step].halves[0] >> 16 : own.size()),
                             work.warp_cycles(kConvolveShapes[of.shape_index], 1)});
        }
      }
    }

    // The longest task goes first, each to the warp that has least to do.
    std::stable_sort(planned.begin(), planned.end(), [](auto& a, auto& b) { return a.cycles > b.cycles; });
    std::vector<std::pair<double, std::vector<Planned>>> warps(of.grid.warps);
    const auto has_less = [](const auto& a, const auto& b) { return a.first < b.first; };
    for (const Planned& next : planned) {
      auto& [cycles, dealt] = *std::min_element(warps.begin(), warps.end(), has_less);
      cycles += next.cycles;
      dealt.push_back(next);
    }
    // Every fourth warp shares a tensor core, so they are listed back and forth.
    std::stable_sort(warps.rbegin(), warps.rend(), has_less);
    for (size_t first = 4; first < warps.size(); first += 8) {
      std::reverse(warps.begin() + first, warps.begin() + std::min(first + 4, warps.size()));
    }
    for (auto& [cycles, dealt] : warps) {
      std::stable_sort(dealt.begin(), dealt.end(), [](auto& a, auto& b) { return a.first_box < b.first_box; });
      std::vector<Task>& in_warp = tasks.emplace_back();
      for (size_t index = 0; index < dealt.size(); ++index) {
        in_warp.push_back(dealt[index].task);
        in_warp.back().keeps_from = index + 1 < dealt.size() ? dealt[index + 1].first_box : own.size();
      }
      in_warp.push_back({-1, 0, 0, uint16_t(own.size()), 0, 0, {}});
    }
    for (int32_t& channel : boxes.emplace_back(own)) channel *= of.box_channels;
  }

  void add_steps(Table<PlannedStep> in_task, const std::vector<int32_t>& own) {
    for (const PlannedStep& planned : in_task) {
      const bool is_last = &planned + 1 == in_task.end();
      Step step{{}, uint8_t(planned.shape.number()), uint8_t(is_last ? 0 : (&planned)[1].shape.fragments()), {}};
      for (int index = 0; index < 2; ++index) {
        const Half& half = planned.halves[index];
        const int32_t columns = of.box_channels / 8;
        step.halves[index] = uint32_t(Panels::place(own, box_of(half, of.box_channels))) << 16 |
                             (of.tile.pixel_of(list.stacks[half.stack]) * columns + half.column % columns);
        step.masks[index] = list.matrix->column_masks[half.column];
      }
      steps.push_back(step);
      list.append_fragments(planned, fragments);
    }
  }

  const ConvolveCandidate& of;
  const StepList& list;
  std::vector<std::vector<int32_t>> boxes;
  std::vector<std::vector<Task>> tasks;
  std::vector<Step> steps;
  std::vector<Fragment> fragments;
};

class ConvolveSchedule final : public Schedule {
 public:
  ConvolveSchedule(const ConvolveCandidate& of, const Program& program, const bs_cuda_context& context)
      : facts_(device_facts()),
        dtype_(of.request.problem.dtype),
        shape_index_(of.shape_index),
        grid_(of.grid),
        scratch_bytes_(of.scratch_bytes),
        boxes_(context, side_by_side(program.boxes, -1, job_.boxes_pitch)),
        tasks_(context, side_by_side(program.tasks, Task{}, job_.tasks_pitch)),
        steps_(context, program.steps),
        columns_(context, of.tile.columns(*of.stencil)),
        fragments_(of, context, program.fragments),
        filter_(of.request.plan, of.request.problem, context, of.kernel, digest_of(program.fragments),
                of.scratch_bytes - kScratchAlignment) {
    const Stencil& stencil = *of.stencil;
    const ChannelGrid& channels = of.request.plan.channel_grid(of.request.problem.pass);
    sources_ = of.tile.source_boxes(stencil, channels.source_channels, of.box_channels);
    job_.units = of.tile.units(stencil, of.panels);
    job_.segments = of.tile.segments(stencil, of.pixel_bytes());
    job_.ring = of.ring();
    job_.box_bytes = of.tile.loaded_pixels() * of.pixel_bytes();
    job_.pixel_bytes = of.pixel_bytes();
    job_.row_bytes = Tile::index_in(of.tile.box_lengths, of.tile.next_row) * of.pixel_bytes();
    job_.boxes = boxes_.rows<int32_t>();
    job_.tasks = tasks_.rows<Task>();
    job_.steps = steps_.rows<Step>();
    job_.columns = columns_.rows<Column>();
    job_.result_channels = channels.result_channels;
    job_.row_axis = stencil.row_axis;
    job_.by_row_step = make_magic(stencil.row_spacing * stencil.axes[stencil.row_axis].result_step);
    job_.row_stride = int64_t{job_.by_row_step.divisor} * channels.result_channels;
    for (int axis = 0; axis < kAxes; ++axis) {
      job_.result_sizes[axis] = stencil.axes[axis].result_size;
      job_.result_steps[axis] = stencil.axes[axis].result_step;
      if (axis > stencil.row_axis) job_.row_stride *= job_.result_sizes[axis];
    }
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const Tensors& tensors, void* stream) const override {
    const TensorMap sources = make_tensor_map(tensors.source, sources_);
    Queue queue = facts_.queue(stream);
    const auto packed = filter_.get(tensors, stream, aligned(tensors.scratch), [&](void* to) {
      pack_weights(queue, fragments_.table(), tensors.operand, to);
      queue.starts_early = true;  // only after a kernel that wrote nothing else
    });
    Convolution job = job_;
    job.packed = packed.get();
    job.result = tensors.result;
    convolve(queue, dtype_, shape_index_, grid_, job, sources, tensors.epilogue);
  }

 private:
  static int64_t digest_of(const std::vector<Fragment>& fragments) {
    return std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(fragments.data()), fragments.size() * sizeof(Fragment)});
  }

  const DeviceFacts facts_;
  const int32_t dtype_, shape_index_;
  const Grid grid_;
  const size_t scratch_bytes_;
  Convolution job_{};
  Boxes sources_;
  const Upload boxes_, tasks_, steps_, columns_;
  const DeviceFragments fragments_;
  const PackedFilter filter_;
};

std::unique_ptr<const Schedule> ConvolveCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<ConvolveSchedule>(*this, Program(*this), context);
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

}  // namespace

Candidates convolve_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil) {
  const auto matrix = BsrMatrix::of(*request.plan.channels, request.problem.pass == BS_FPROP, ChannelOrder::kNatural);
  Shortlist shortlist;
  for (const int groups : {2, 4}) {
    const auto list = std::make_shared<const StepList>(matrix, *stencil, groups, true);
    Work all, longest;
    for (int32_t task = 0; task < list->strip_count * list->phase_count; ++task) {
      Work own;
      for (Work* work : {&own, &all}) work->add(list->of(task / list->phase_count, task % list->phase_count));
      if (own.fragments >= longest.fragments) longest = own;
    }
    std::vector<std::pair<int32_t, std::shared_ptr<const Panels>>> cuts;
    for (const int32_t box_channels : kBoxChannels) {
      for (const int32_t strips : panel_sizes(list->strip_count)) {
        auto cut = std::make_shared<const Panels>(*list, strips, box_channels);
        if (cut->most_boxes <= UINT16_MAX) cuts.emplace_back(box_channels, std::move(cut));
      }
    }

    for (const ConvolveShape& shape : kConvolveShapes) {
      if (shape.groups != groups) continue;
      for (const Tile& tile : Tile::promising(*stencil, shape.rows)) {
        for (const auto& [box_channels, cut] : cuts) {
          ConvolveCandidate candidate(request, stencil, list, tile, box_channels);
          candidate.shape_index = &shape - kConvolveShapes;
          candidate.cut = cut;
          // No more warps than finish the tasks in as many rounds.
          const int32_t tasks = cut->strips_in_panel * list->phase_count * tile.column_groups;
          int32_t last_warps = 0;
          for (const int32_t most : {8, 12, 15}) {
            candidate.grid.warps = ceil_div(tasks, ceil_div(tasks, std::min(most, shape.most_warps)));
            if (std::exchange(last_warps, candidate.grid.warps) == candidate.grid.warps) continue;
            if (!candidate.estimate(all, longest)) continue;
            shortlist.consider(candidate,
                               (candidate.shape_index * 128 + box_channels) * 4 + (candidate.grid.warps - 1) / 4);
          }
        }
      }
    }
  }
  return shortlist.all();
}

}  // namespace blocksparse::cuda::tma
