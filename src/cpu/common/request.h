// What the dispatcher asks of an algorithm, and the algorithm's answer.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/plan.h"
#include "cpu/common/isa.h"
#include "cpu/common/row_tiles.h"
#include "cpu/common/taps.h"

namespace blocksparse::cpu {

class Pass;

struct Request {
  Request(const bs_plan& the_plan, const Problem& the_call, const Isa& the_isa, int32_t thread_count)
      : plan(the_plan),
        call(the_call),
        isa(the_isa),
        threads(thread_count),
        grid(plan.channel_grid(call.pass)),
        image(plan.image_grid(call.pass)),
        common(kernels<CommonKernels>()),
        taps(plan.cache.get<ImageTaps>({grid.forward}, image)),
        rows(plan.channels->cache.get<RowTiling>({grid.forward, common.tile_rows}, grid, common.tile_rows)) {}

  template <typename Kernels>
  const Kernels& kernels() const {
    return isa.kernels<Kernels>(call.dtype);
  }

  // A Tiling(request) that all image sizes and batches share. It may depend on the channel tables and the vector unit,
  // and on whatever else `variant` stands for.
  template <typename Tiling>
  std::shared_ptr<const Tiling> tiling(int64_t variant = 0) const {
    return plan.channels->cache.get<Tiling>({grid.forward, common.lanes, common.tile_rows, variant}, *this);
  }

  const bs_plan& plan;
  const Problem call;
  const Isa& isa;
  const int32_t threads;
  const ChannelGrid& grid;
  const ImageGrid& image;
  const CommonKernels& common;
  const std::shared_ptr<const ImageTaps> taps;
  const std::shared_ptr<const RowTiling> rows;
};

struct Offer {
  // Of all tasks together (costs.h). The algorithm decides the rounding, so this must not depend on the threads.
  double cycles;
  std::function<std::shared_ptr<const Pass>()> make_pass;  // while the request lives
};

// An algorithm's one entry. It makes no offer for a call that it cannot run.
using Offerer = std::optional<Offer>(const Request&);

}  // namespace blocksparse::cpu
