// The filter gradient: dot products along the slots of a band, between packed inputs and packed output gradients.
// Each share of the bands has its own sums. The task that finishes a panel last adds them in a fixed order.
#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace blocksparse::cpu {
namespace {

class FilterGradient {
 public:
  FilterGradient(const Schedule& schedule, const bs_tensors& tensors)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        tensors_(tensors),
        scratch_(schedule.lay_out(tensors.scratch)) {}

  void run_task(int worker, int64_t task) const {
    const Bands& bands = schedule_.bands;
    const Workspace workspace = schedule_.workspace(scratch_, worker);
    const int64_t shares = schedule_.choice.shares, share = task % shares;
    const Group& group = schedule_.choice.grouping->groups[task / shares];
    const int64_t first = part_start(bands.count(), shares, share), end = part_start(bands.count(), shares, share + 1);
    for (int64_t index = first; index < end; ++index) {
      const Band band = bands[index];
      schedule_.pack_sources(tensors_.source, band, group, workspace);
      bands.map_results(band, {0, 0, 0}, schedule_.result_strides, workspace.offsets);
      const SlotMap slots = schedule_.slot_map(workspace.offsets, band.vectors, false, true, workspace.pieces);
      for (int32_t number = group.first_panel; number < group.first_panel + group.panel_count; ++number) {
        const Panel& panel = schedule_.tiling->panels[number];
        kernels_.pack[schedule_.call.layout](
            {tensors_.operand, slots, table_of(panel.results), workspace.results, schedule_.result_plane_size});
        correlate(panel, band, workspace, scratch_.weights + share * schedule_.weight_bytes, index > first);
        if (index == end - 1 && ++scratch_.panel_states[number] == shares) finish(panel);
      }
    }
  }

 private:
  void correlate(const Panel& panel, const Band& band, const Workspace& workspace, char* sums, bool add) const {
    Product product = schedule_.product(panel, workspace, sums);
    const int64_t chunks = ceil_div(band.vectors, correlate_vectors(kernels_));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t first = part_start(band.vectors, chunks, chunk),
                    skip = first * kernels_.lanes * kernels_.real_bytes;
      product.vectors = part_start(band.vectors, chunks, chunk + 1) - first;
      product.sources = workspace.sources + skip;
      product.results = workspace.results + skip;
      product.add = add || chunk > 0;
      kernels_.correlate(product);
    }
  }

  void finish(const Panel& panel) const {
    const int64_t taps = schedule_.taps.live.size;
    char* sums = scratch_.weights + panel.first_weight * taps * kernels_.real_bytes;
    for (int64_t share = 1; share < schedule_.choice.shares; ++share) {
      kernels_.add(sums + share * schedule_.weight_bytes, sums, panel.weight_count * taps);
    }
    for (const Tile& tile : panel.tiles) {
      for (const UpdatItem& span : schedule_.tiling->updat_spans[tile.item]) {
        kernels_.unpack_weights(schedule_.grid, tile, span, schedule_.taps, scratch_.weights, tensors_.result);
      }
    }
  }

  const Schedule& schedule_;
  const Kernels& kernels_;
  const bs_tensors& tensors_;
  const Scratch scratch_;
};

}  // namespace

void filter_gradient(const Schedule& schedule, const bs_tensors& tensors, const bs_threads* threads) {
  const FilterGradient gradient(schedule, tensors);
  run_tasks(threads, schedule.choice.workers, schedule.task_count(),
            [&](int worker, int64_t task) { gradient.run_task(worker, task); });
}

}  // namespace blocksparse::cpu
