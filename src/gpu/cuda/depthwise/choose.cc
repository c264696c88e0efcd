#include "gpu/cuda/depthwise/choose.h"

#include <utility>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/common/rates.h"
#include "gpu/cuda/common/stencil.h"

namespace blocksparse::cuda {
namespace depthwise {
namespace {

constexpr const char* kName = "depthwise";
constexpr int32_t kSlabPackets[] = {8, 16, 24, 48};  // at most. A block of the filter gradient has 5 threads for each
constexpr int64_t kMostCount = 1 << 30;              // of threads, and of weights
constexpr double kIssueCycles = 0.3;                 // of a warp's instruction, with four schedulers at work

// Empty unless each channel feeds itself, once, and no other.
std::vector<int32_t> pairs_of_channels(const ChannelPlan& plan) {
  const ChannelGrid& grid = plan.fprop;
  if (plan.sizes.pairs != grid.source_channels || plan.sizes.pairs != grid.result_channels) return {};
  std::vector<int32_t> pairs(plan.sizes.pairs, -1);
  for (const Block& block : grid.blocks) {
    const int32_t* channels = &grid.channels[block.first_channel];
    if (block.input_count > 1 || block.output_count > 1 || channels[0] != channels[1]) return {};
    if (std::exchange(pairs[channels[0]], block.first_pair) >= 0) return {};
  }
  return pairs;
}

// False if there are too many columns.
bool lay_out(Program& program, const Stencil& stencil, int32_t channels, int32_t tallest_stack) {
  const Extent order{0, 1, stencil.row_axis, 5 - stencil.row_axis};
  Columns& columns = program.columns;
  int64_t source_stride = channels, result_stride = channels;
  double count = 1;
  for (int index = kAxes - 1; index >= 0; --index) {
    const Stencil::Axis& axis = stencil.axes[index];
    const int own = order[index];  // a swap is its own inverse
    columns.sources[own] = {axis.source_step, axis.source_size, source_stride};
    columns.results[own] = {axis.result_step, axis.result_size, result_stride};
    source_stride *= axis.source_size, result_stride *= axis.result_size;
    const int64_t spacing = stencil.row_spacing;
    columns.by_count[own] =
        make_magic(own == kRowAxis ? ceil_div(axis.positions, spacing * kRows) * spacing : axis.positions);
    count *= columns.by_count[own].divisor;
    // A column's overhang must stay within 32 bits.
    if (own == kRowAxis && 16 * spacing * std::max(axis.source_step, axis.result_step) > kMostCount) return false;
  }
  if (count * channels / kCorrelateChannels > kMostCount) return false;
  columns.count = count, columns.channels = channels, columns.by_row_spacing = make_magic(stencil.row_spacing);

  for (const Extent& at : stencil.phases) {
    Phase& phase = program.phases.emplace_back();
    for (int own = 0; own < kAxes; ++own) {
      phase.shifts[own] = at[order[own]];
      phase.offset += phase.shifts[own] * columns.results[own].stride;
    }
  }
  for (const Stack& planned : stencil.stacks(tallest_stack)) {
    Phase& phase = program.phases[planned.phase];
    if (phase.end_stack == 0) phase.first_stack = program.stacks.size();
    TapStack& stack = program.stacks.emplace_back();
    phase.end_stack = program.stacks.size();
    for (int own = 0; own < kAxes; ++own) {
      stack.shifts[own] =
          stencil.segments[planned.segment][order[own]] + planned.shift[order[own]] * columns.sources[own].step;
      stack.offset += stack.shifts[own] * columns.sources[own].stride;
    }
    stack.height = planned.height, stack.first_tap = planned.taps[0];
    stack.tap_step = planned.height > 1 ? planned.taps[1] - planned.taps[0] : 0;
    program.side = std::max(program.side, planned.height > 3 ? 5 : 3);
  }
  return true;
}

Offer offer(const Request& request, const Kernel&) {
  const Problem& problem = request.problem;
  const auto program = std::make_shared<Program>();
  program->pairs = pairs_of_channels(*request.plan.channels);
  const int32_t channels = program->pairs.size();
  if (channels == 0) return {{}, "each channel must feed itself and no other"};
  if (problem.dtype == BS_FLOAT64) return {{}, "it takes no float64"};
  if (problem.layout != BS_CHANNELS_LAST) return {{}, "it takes channels last alone"};
  if (channels * element_bytes(problem.dtype) % 16) return {{}, "its channels come in multiples of 16 bytes"};
  const std::optional<Stencil> stencil = Stencil::of(request.plan.image_grid(problem.pass), problem.batch, 1);
  const int32_t tallest = problem.pass == BS_UPDAT ? longest_side(element_bytes(problem.dtype)) : Stack::kTallest;
  if (!stencil || request.plan.weight_count() > kMostCount || !lay_out(*program, *stencil, channels, tallest)) {
    return {{}, "its channels, taps, strides or sizes are too many"};
  }
  if (problem.pass == BS_UPDAT) {
    if (stencil->has_dead_taps || stencil->phases.size() > 1)
      return {{}, "part of the filter never lands in the image"};
    program->stacks.resize(round_up(program->stacks.size(), program->side));
  }
  Candidates all;
  for (const int32_t most_packets : kSlabPackets) {
    const auto candidate = std::make_shared<DepthwiseCandidate>(request, program, most_packets);
    if (all.empty() || all.back()->explain() != candidate->explain()) all.push_back(candidate);
  }
  return {all, nullptr};
}

}  // namespace

DepthwiseCandidate::DepthwiseCandidate(const Request& asked, std::shared_ptr<const Program> shared,
                                       int32_t most_packets)
    : request(asked), program(std::move(shared)), columns(program->columns) {
  kernel = kName;
  needs_alignment = true;
  const bool is_updat = request.problem.pass == BS_UPDAT;
  const int64_t element = element_bytes(request.problem.dtype), weights = request.plan.weight_count();
  const int32_t width = is_updat ? kCorrelateChannels : 16 / element, packets = columns.channels / width;
  const int32_t threads = is_updat ? kCorrelateThreads : kConvolveThreads;
  // A slab is whole sectors.
  const int32_t in_slab = round_up(ceil_div(packets, ceil_div(packets, most_packets)), 32 / (width * element));
  columns.by_slab_packets = make_magic(std::min(in_slab, packets));
  columns.by_slabs = make_magic(ceil_div(packets, in_slab));
  columns.block_columns = threads / columns.by_slab_packets.divisor;

  const int64_t rounds = ceil_div(columns.count, columns.block_columns), slabs = columns.by_slabs.divisor;
  splits = rounds;
  if (is_updat) {
    groups = program->stacks.size() / program->side;
    const int64_t resident = request.device.multiprocessors * resident_blocks(program->side, element);
    splits = ceil_div(rounds, ceil_div(rounds, std::max<int64_t>(resident / (slabs * groups), 1)));
  }
  blocks = splits * slabs * groups;
  scratch_bytes = kScratchAlignment + (is_updat ? splits * weights * sizeof(float) : weights * element);

  double taps = 0, loads = kRows * (is_updat ? groups : program->phases.size());  // of a column
  for (const TapStack& stack : program->stacks) {
    const int32_t height = is_updat ? program->side : stack.height;
    taps += height, loads += kRows + height - 1;
  }
  flops = 2.0 * rounds * slabs * threads * width * kRows * taps;
  bytes = double(columns.count) * columns.channels * element * loads;
  const double turns = ceil_div(blocks, request.device.multiprocessors) * ceil_div(rounds, splits);
  const double issue = turns * threads / kWarpSize * (taps * kRows * width + loads * (width + 6)) * kIssueCycles;
  // Neighbouring blocks load the same columns, and a narrow slab uses only a part of each line.
  const double traffic = 1 + 0.1 * (program->side - 1) / columns.block_columns + 1.0 / (in_slab * width * element);
  cycles = 2 * kLaunchCycles + std::max(issue, memory_cycles(request) * traffic);
}

std::string DepthwiseCandidate::explain() const {
  return join(pass_name(request.problem.pass), " on ", kernel, ": ", blocks, " blocks over ", columns.block_columns,
              " columns of ", columns.by_slab_packets.divisor, " packets; ", scratch_bytes, " bytes of scratch");
}

}  // namespace depthwise

std::vector<Kernel> depthwise_kernels() { return {{depthwise::kName, depthwise::offer, 0}}; }

}  // namespace blocksparse::cuda
