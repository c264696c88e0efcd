#include "cpu/pass.h"

#include <cmath>

#include "cpu/in_place.h"
#include "cpu/patches.h"
#include "cpu/schedule.h"

namespace blocksparse::cpu {
namespace {

// The algorithm decides the rounding, so the threads have no say in it.
struct ChosenPass {
  ChosenPass(const bs_plan& plan, const Problem& call, const Isa& isa, int32_t threads, Algorithm setting) {
    const Kernels& kernels = isa.kernels[call.dtype];
    const ChannelGrid& grid = plan.channel_grid(call.pass);
    const ImageGrid& image = plan.image_grid(call.pass);
    const Cache& cache = plan.channels->cache;
    const auto tiling =
        cache.get<ChannelTiling>({grid.forward, kernels.lanes, kernels.tile_rows}, *plan.channels, grid, kernels);
    Choice planes = choose(*tiling, image, kernels, call, threads, setting);

    const auto strips_for = [&](bool patches) {
      const Cache::Key key{grid.forward, reinterpret_cast<intptr_t>(&kernels), patches};
      return cache.get<StripTiling>(key, grid, tiling, kernels, patches);
    };

    double least = setting == Algorithm::kInPlace || setting == Algorithm::kPatches ? INFINITY : planes.cycles;
    const bool is_fastest = setting == Algorithm::kFastest, channels_last = call.layout == BS_CHANNELS_LAST;
    if (channels_last && (is_fastest || setting == Algorithm::kDirect || setting == Algorithm::kInPlace)) {
      const auto strips = strips_for(false);
      if (const double cycles = in_place_cycles(*strips, image, call); cycles < least) {
        pass = make_in_place_pass(plan, call, isa, strips, least = cycles, threads);
      }
    }
    if (channels_last && (is_fastest || setting == Algorithm::kPatches)) {
      const auto strips = strips_for(true);
      if (auto patches = choose_patches(*strips, image, kernels, call, threads); patches && patches->cycles < least) {
        pass = make_patch_pass(plan, call, isa, strips, std::move(*patches));
      }
    }
    if (!pass) pass = std::make_shared<Schedule>(plan, call, isa, tiling, std::move(planes));
  }

  std::shared_ptr<const Pass> pass;
};

}  // namespace

std::shared_ptr<const Pass> Pass::of(const bs_plan& plan, const Problem& call, int32_t threads) {
  const Isa& isa = current_isa();
  const Algorithm setting = algorithm_setting();
  const Cache::Key key{call.pass,
                       call.dtype,
                       call.layout,
                       call.batch,
                       reinterpret_cast<intptr_t>(&isa),
                       threads,
                       static_cast<int>(setting)};
  return plan.cache.get<ChosenPass>(key, plan, call, isa, threads, setting)->pass;
}

}  // namespace blocksparse::cpu
