// Writes the program of a filter gradient, puts it on the device and launches it.
#include <algorithm>

#include "gpu/cuda/persistent/correlate_choice.h"
#include "gpu/cuda/persistent/tables.h"

namespace blocksparse::cuda::persistent {
namespace {

class Program {
 public:
  explicit Program(const CorrelateCandidate& candidate) : walk(candidate), of_(candidate) {
    for (const JobPanel& panel : *of_.panels) add_panel(panel);
  }

  WalkTables walk;
  std::vector<Job> jobs;
  std::vector<Partials> partials;

 private:
  void add_panel(const JobPanel& panel) {
    const Sizes& sizes = of_.request.plan.channels->sizes;
    const Table<int32_t> sectors = table_of(panel.sectors);
    const int32_t number = &panel - of_.panels->data(), first_gradient = first_gradient_sector(of_.request);
    const int32_t source_boxes = walk.add_boxes(sectors.slice(0, panel.source_sectors), 0, sizes.in_channels);
    const int32_t gradient_boxes = walk.add_boxes(
        sectors.slice(panel.source_sectors, sectors.size - panel.source_sectors), first_gradient, sizes.out_channels);
    walk.add_blocks(number, source_boxes, gradient_boxes);

    const int32_t fragments = panel.fragments, blocks = of_.blocks_of_panels[number];
    for (int32_t fragment = 0; fragment < fragments; ++fragment) {
      partials.push_back({partial_count_ + fragment, fragments, blocks * of_.replicas});
    }
    for (auto block = walk.assignments.end() - blocks; block != walk.assignments.end(); ++block) {
      block->first_partial = partial_count_, block->panel_fragments = fragments;
      partial_count_ += of_.replicas * fragments;
    }

    const int32_t packets = of_.box_channels / 8;  // in a pixel
    const auto offset_of = [&](int32_t place, int32_t channel, int32_t box_pixels) {
      const int32_t packet = 2 * place + channel / 8 % 2;
      return packet / packets * box_pixels * packets + packet % packets;
    };
    const size_t first_fragment = walk.fragments.size(), first_job = jobs.size();
    const std::vector<int32_t> warps = panel.deal(*of_.jobs, of_.replicas, of_.grid.warps);
    auto warp = warps.begin();
    jobs.resize(first_job + of_.grid.warps);
    for (const int32_t member : panel.members) {
      const PlannedJob& planned = (*of_.jobs)[member];
      const StepShape shape{planned.shape().height, 0, planned.shape().groups, false};
      Job job{uint16_t(walk.fragments.size() - first_fragment), uint8_t(shape.number()), 0, 0, {}, {}};
      // Results past the last channel have no weights, so they may read any gradients.
      for (int pair = 0; pair < 2; ++pair) {
        const bool is_real = 2 * pair < shape.groups && planned.channel + 16 * pair < sizes.out_channels;
        const int32_t channel = planned.channel + (is_real ? 16 * pair : 0);
        const int32_t place = panel.place_of(first_gradient + channel / kSectorChannels) - panel.source_sectors;
        job.gradient_offsets[pair] =
            source_boxes * of_.tile.source_pixels * packets + offset_of(place, channel, of_.tile.result_pixels());
      }
      for (const PlannedStep* step : planned.steps) {
        for (int index = 0; index < 2; ++index) {
          const int32_t channel = step->halves[index].column * 8;
          job.source_offsets[index][job.step_count] =
              offset_of(panel.place_of(channel / kSectorChannels), channel, of_.tile.source_pixels) +
              of_.tile.pixel_of(of_.steps->stacks[step->halves[index].stack]) * packets;
        }
        of_.steps->append_fragments(*step, walk.fragments);
        ++job.step_count;
      }
      for (; job.replica < of_.replicas; ++job.replica) jobs[first_job + *warp++] = job;
    }
  }

  const CorrelateCandidate& of_;
  int32_t partial_count_ = 0;
};

class CorrelateSchedule final : public Schedule {
 public:
  CorrelateSchedule(const CorrelateCandidate& of, const Program& program, const bs_cuda_context& context)
      : facts_(device_facts()),
        dtype_(of.request.problem.dtype),
        most_partials_(*std::max_element(of.blocks_of_panels.begin(), of.blocks_of_panels.end()) * of.replicas),
        grid_(of.grid),
        scratch_bytes_(of.scratch_bytes),
        cleared_bytes_(of.stencil->has_dead_taps ? 2 * of.request.plan.weight_count() : 0),
        walk_(program.walk, context),
        gradients_(context,
                   of.tile.gradient_box(*of.stencil, of.request.plan.channels->sizes.out_channels, of.pixel_bytes())),
        jobs_(context, program.jobs),
        partials_(context, program.partials),
        pass_{{}, {}, of.tile.rows, of.tile.column_groups, of.replicas, jobs_.rows<Job>(), walk_.columns(), nullptr} {}

  size_t scratch_bytes() const override { return scratch_bytes_; }

  void run(const Tensors& tensors, void* stream) const override {
    Correlation pass = pass_;
    pass.walk = walk_.over(tensors);
    pass.gradients = gradients_.of(tensors.operand);
    pass.partial_sums = reinterpret_cast<float*>(aligned(tensors.scratch));
    const Queue queue = facts_.queue(stream);
    if (cleared_bytes_) fill_on(stream, tensors.result, 0, cleared_bytes_);  // no fragment holds a tap that never lands
    correlate(queue, dtype_, grid_, pass);
    add_partial_sums(queue, dtype_, walk_.fragments(), partials_.rows<Partials>(), most_partials_, pass.partial_sums,
                     tensors.result);
  }

 private:
  const DeviceFacts facts_;
  const int32_t dtype_, most_partials_;
  const Grid grid_;
  const size_t scratch_bytes_, cleared_bytes_;
  const DeviceWalk walk_;
  const DeviceBox gradients_;
  const Upload jobs_, partials_;
  const Correlation pass_;
};

}  // namespace

std::unique_ptr<const Schedule> CorrelateCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<CorrelateSchedule>(*this, Program(*this), context);
}

}  // namespace blocksparse::cuda::persistent
