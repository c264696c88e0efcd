#include "cpu/screening/driver.h"

#include "cpu/common/isa.h"
#include "cpu/common/parallel.h"
#include "cpu/common/parts.h"
#include "cpu/screening/kernels.h"

namespace blocksparse::cpu {
namespace {

Table<Run> runs_of_axis(const ImageGrid& image, int axis) {
  const int32_t first = image.phases[image.first_phase(axis)];
  return image.runs.slice(first, image.phases[image.first_phase(axis + 1)] - first);
}

}  // namespace

void redo_results(const bs_plan& plan, const Problem& problem, const Tensors& tensors,
                  const std::vector<ResultRow>& results, const bs_threads& threads, const Backend& backend) {
  const ChannelGrid& grid = plan.channel_grid(problem.pass);
  const ImageGrid& image = plan.image_grid(problem.pass);
  const Isa& isa = current_isa();
  const int64_t count = results.size(), tasks = problem.batch * count, positions = image.result_positions();
  const int workers = std::min<int64_t>(std::clamp(threads.count, 1, kMostThreads), tasks);

  const int64_t vector_floats = 2 * (grid.result_channels + kLineFloats), sum_floats = round_up(positions, kLineFloats);
  const Backend::Memory memory = backend.scratch((vector_floats + workers * sum_floats) * sizeof(float));
  float* floats = static_cast<float*>(memory.get());
  const Epilogue epilogue =
      isa.kernels<CommonKernels>(problem.dtype).prepare_epilogue(tensors.epilogue, grid.result_channels, floats);
  const auto compute = isa.kernels<LoneResultKernels>(problem.dtype).compute;

  run_tasks(&threads, workers, tasks, [&](int worker, int64_t task) {
    const auto steps = [&](int64_t channels, int64_t size) {
      const bool is_last = problem.layout == BS_CHANNELS_LAST;
      return LoneResult::Steps{task / count * channels * size, is_last ? 1 : size, is_last ? channels : 1};
    };
    const ResultRow result = results[task % count];
    compute({grid,
             image,
             grid.items[result.item],
             result.row,
             {runs_of_axis(image, 0), runs_of_axis(image, 1), runs_of_axis(image, 2)},
             image.taps(),
             positions,
             tensors.source,
             tensors.operand,
             tensors.result,
             steps(grid.source_channels, image.source_positions()),
             steps(grid.result_channels, positions),
             epilogue,
             floats + vector_floats + worker * sum_floats});
  });
}

}  // namespace blocksparse::cpu
