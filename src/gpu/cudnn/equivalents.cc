#include "gpu/cudnn/equivalents.h"

#include <numeric>
#include <utility>

#include "gpu/cudnn/delegation.h"
#include "gpu/cudnn/routes.h"

namespace blocksparse::cudnn {
namespace {

constexpr size_t kTimedEngines = 4;
constexpr int64_t kMostPairs = 1 << 24;  // in an equivalent's table, which the host builds while the user waits

// The most equal groups of neighbouring channels that keep each block whole.
int32_t most_groups(const ChannelGrid& grid) {
  const auto keeps_whole = [&](int32_t groups, const Block& block) {
    const int32_t inputs = grid.source_channels / groups, outputs = grid.result_channels / groups;
    const int32_t* channels = &grid.channels[block.first_channel];
    for (int32_t index = 1; index < block.input_count + block.output_count; ++index) {
      if (channels[index] / (index < block.input_count ? inputs : outputs) != channels[0] / inputs) return false;
    }
    return true;
  };
  const int32_t common = std::gcd(grid.source_channels, grid.result_channels);
  for (int32_t groups = common;; --groups) {
    const auto is_kept = [&](const Block& block) { return keeps_whole(groups, block); };
    if (common % groups == 0 && std::all_of(grid.blocks.begin(), grid.blocks.end(), is_kept)) return groups;
  }
}

// One for each engine that the preference allows to be timed. The first that is made builds the equivalent for all.
std::vector<gpu::Entrant> entrants_of(const bs_plan& plan, const Problem& call, int32_t preference, int32_t groups) {
  const int64_t inputs = plan.channels->sizes.in_channels / groups,
                outputs = plan.channels->sizes.out_channels / groups;
  const int64_t pairs = groups * inputs * outputs, taps = plan.image.mpq.taps();
  if (pairs > kMostPairs || pairs * taps > kMaxWeights) return {};
  const double flops = 2.0 * pairs * taps * plan.image.mpq.result_positions() * call.batch;

  struct Attempt {
    bool is_made = false;
    std::shared_ptr<Delegation> equivalent;
  };
  const auto attempt = std::make_shared<Attempt>();
  std::vector<gpu::Entrant> all;
  for (size_t rank = 0; rank < timed_engines(preference, kTimedEngines); ++rank) {
    const auto make = [=, &plan](const bs_cuda_context& context) {
      std::shared_ptr<Delegation>& equivalent = attempt->equivalent;
      if (!std::exchange(attempt->is_made, true)) {
        start_on_current_device();
        equivalent = std::make_shared<Delegation>(plan, call, context, Layout(plan, call, rules_of(context), groups));
      }
      if (!equivalent) fail(BS_UNAVAILABLE, "cuDNN cannot run this equivalent");
      return equivalent->contender(preference, rank);
    };
    const std::string line = join(pass_name(call.pass), " on cudnn: ", groups, groups > 1 ? " groups" : " group",
                                  " of ", inputs, "x", outputs, " channels, plan ", rank);
    all.push_back({line, flops, true, rank == 0, make});
  }
  return all;
}

}  // namespace

std::vector<gpu::Entrant> entrants(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  if (context.workspace_byte_limit == 0 || gpu::is_kernel_forced() || !is_available(plan)) return {};
  const int32_t groups = most_groups(plan.channels->fprop), preference = preference_of(context);
  const std::vector<gpu::Entrant> kinds[] = {
      plan.routes ? entrants_of_routes(plan, call, preference) : std::vector<gpu::Entrant>(),
      groups > 1 ? entrants_of(plan, call, preference, groups) : std::vector<gpu::Entrant>(),
      entrants_of(plan, call, preference, 1)};
  std::vector<gpu::Entrant> all;
  for (size_t rank = 0; rank < Selector::kMostCandidates; ++rank) {
    for (const auto& own : kinds) {
      if (rank < own.size()) all.push_back(own[rank]);
    }
  }
  return all;
}

}  // namespace blocksparse::cudnn
