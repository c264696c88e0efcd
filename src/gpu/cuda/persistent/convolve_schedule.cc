// Writes the program of a forward pass or an input gradient, puts it on the device and launches it.
#include <algorithm>

#include "gpu/cuda/common/packed_filter.h"
#include "gpu/cuda/persistent/convolve_choice.h"
#include "gpu/cuda/persistent/tables.h"

namespace blocksparse::cuda::persistent {
namespace {

class Program {
 public:
  explicit Program(const ConvolveCandidate& candidate) : walk(candidate), of_(candidate), list_(*candidate.steps) {
    for (const StripPanel& panel : *of_.panels) add_panel(panel);
    steps.push_back({});  // a warp fetches one ahead
    // Lists of one length, so that a warp finds its own without a table.
    for (const auto& own : of_warps_) tasks_pitch = std::max<int32_t>(tasks_pitch, own.size());
    for (auto& own : of_warps_) {
      own.resize(tasks_pitch);
      tasks.insert(tasks.end(), own.begin(), own.end());
    }
  }

  WalkTables walk;
  std::vector<Task> tasks;
  int32_t tasks_pitch = 0;
  std::vector<Step> steps;

 private:
  void add_panel(const StripPanel& panel) {
    const int32_t channels = of_.request.plan.channel_grid(of_.request.problem.pass).source_channels;
    const int32_t boxes = walk.add_boxes(table_of(panel.sectors), 0, channels);
    walk.add_blocks(&panel - of_.panels->data(), boxes, 0);

    // Until a warp's tasks are in order, keeps_from is each one's own first box.
    std::vector<std::vector<Task>> dealt(of_.grid.warps);
    const std::vector<int32_t> warps = panel.deal(of_.tile.column_groups, of_.grid.warps);
    auto warp = warps.begin();
    for (const int32_t strip : panel.members) {
      for (int32_t phase = 0; phase < list_.phase_count; ++phase) {
        const Table<PlannedStep> planned = list_.of(strip, phase);
        Task task{strip * list_.groups * 8, int32_t(steps.size()), int32_t(walk.fragments.size()), 0, 0, 0, {}};
        std::copy_n(of_.stencil->phases[phase].begin(), kAxes, task.phase);
        add_steps(planned, panel);
        task.keeps_from = planned.size ? steps[task.first_step].halves[0] >> 16 : boxes;
        task.first_step_fragments = planned.size ? planned[0].shape.fragments() : 0;
        for (; task.column_group < of_.tile.column_groups; ++task.column_group) dealt[*warp++].push_back(task);
      }
    }
    for (std::vector<Task>& own : dealt) {
      std::stable_sort(own.begin(), own.end(), [](auto& a, auto& b) { return a.keeps_from < b.keeps_from; });
      own.push_back(
          {-1, int32_t(own.size()), of_.blocks_of_panels[&panel - of_.panels->data()], uint16_t(boxes), 0, 0, {}});
      for (size_t index = 0; index + 1 < own.size(); ++index) own[index].keeps_from = own[index + 1].keeps_from;
      of_warps_.push_back(std::move(own));
    }
  }

  void add_steps(Table<PlannedStep> in_task, const StripPanel& panel) {
    const int32_t packets = of_.box_channels / 8;  // in a pixel
    for (const PlannedStep& planned : in_task) {
      const bool is_last = &planned + 1 == in_task.end();
      Step step{{}, uint8_t(planned.shape.number()), uint8_t(is_last ? 0 : (&planned)[1].shape.fragments()), {}};
      for (int index = 0; index < 2; ++index) {
        const Half& half = planned.halves[index];
        const uint32_t packet = 2 * panel.place_of(sector_of(half)) + half.column % 2;
        step.halves[index] =
            packet / packets << 16 | (of_.tile.pixel_of(list_.stacks[half.stack]) * packets + packet % packets);
        step.masks[index] = list_.matrix->column_masks[half.column];
      }
      steps.push_back(step);
      list_.append_fragments(planned, walk.fragments);
    }
  }

  const ConvolveCandidate& of_;
  const StepList& list_;
  std::vector<std::vector<Task>> of_warps_;
};

class ConvolveSchedule final : public Schedule {
 public:
  ConvolveSchedule(const ConvolveCandidate& of, const Program& program, const bs_cuda_context& context)
      : facts_(device_facts()),
        dtype_(of.request.problem.dtype),
        shape_index_(of.shape_index),
        grid_(of.grid),
        scratch_bytes_(of.scratch_bytes),
        walk_(program.walk, context),
        tasks_(context, program.tasks),
        steps_(context, program.steps),
        filter_(of.request.plan, of.request.problem, context, of.kernel, digest_of(program.walk.fragments),
                of.scratch_bytes - kScratchAlignment) {
    const Stencil& stencil = *of.stencil;
    job_.tasks = tasks_.rows<Task>();
    job_.tasks_pitch = program.tasks_pitch;
    job_.steps = steps_.rows<Step>();
    job_.columns = walk_.columns();
    job_.result_channels = of.request.plan.channel_grid(of.request.problem.pass).result_channels;
    job_.row_axis = stencil.row_axis;
    job_.by_row_step = make_magic(stencil.row_spacing * stencil.axes[stencil.row_axis].result_step);
    job_.row_stride = int64_t{job_.by_row_step.divisor} * job_.result_channels;
    for (int axis = 0; axis < kAxes; ++axis) {
      job_.result_sizes[axis] = stencil.axes[axis].result_size;
      job_.result_steps[axis] = stencil.axes[axis].result_step;
      if (axis > stencil.row_axis) job_.row_stride *= job_.result_sizes[axis];
    }
  }

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const Tensors& tensors, void* stream) const override {
    const Queue queue = facts_.queue(stream);
    const auto packed = filter_.get(tensors, stream, aligned(tensors.scratch), [&](void* to) {
      pack_weights(queue, dtype_, walk_.fragments(), tensors.operand, to);
    });
    Convolution job = job_;
    job.walk = walk_.over(tensors);
    job.packed = packed.get();
    job.result = tensors.result;
    convolve(queue, dtype_, shape_index_, grid_, job, tensors.epilogue);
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
  const DeviceWalk walk_;
  const Upload tasks_, steps_;
  const PackedFilter filter_;
  Convolution job_{};
};

}  // namespace

std::unique_ptr<const Schedule> ConvolveCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<ConvolveSchedule>(*this, Program(*this), context);
}

}  // namespace blocksparse::cuda::persistent
