// The filter gradient: dot products along the slots of a band, between packed inputs and packed output gradients.
// Each share of the bands has its own sums. The task that finishes a panel last adds them in a fixed order.
#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace blocksparse::cpu {
namespace {

class Task {
 public:
  Task(const Schedule& schedule, const Tensors& tensors, const Scratch& scratch, int worker, int64_t task)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        bands_(schedule.bands),
        winograd_(schedule.winograd),
        tensors_(tensors),
        scratch_(scratch),
        workspace_(schedule.workspace(scratch, worker)),
        shares_(schedule.choice.shares),
        share_(task % shares_),
        group_(schedule.choice.grouping->groups[task / shares_]) {}

  void run() const {
    const int64_t first = part_start(bands_.count(), shares_, share_),
                  end = part_start(bands_.count(), shares_, share_ + 1);
    for (int64_t index = first; index < end; ++index) {
      const Band band = bands_[index];
      schedule_.pack_sources(tensors_.source, band, group_, workspace_);
      const SlotMap slots = map_gradients(band);
      for (int32_t number = group_.first_panel; number < group_.first_panel + group_.panel_count; ++number) {
        const Panel& panel = schedule_.tiling->panels[number];
        run_panel(panel, band, slots, index > first);
        if (index == end - 1 && ++scratch_.panel_states[number] == shares_) finish(panel);
      }
    }
  }

 private:
  // With Winograd's algorithm, the phases lie end to end.
  SlotMap map_gradients(const Band& band) const {
    const int32_t phases = winograd_ ? winograd_->size.results : 1;
    for (int32_t phase = 0; phase < phases; ++phase) {
      bands_.map_results(band, {0, phase, 0}, schedule_.result_strides,
                         workspace_.offsets + phase * band.vectors * kernels_.lanes);
    }
    return schedule_.slot_map(workspace_.offsets, phases * band.vectors, false, true, workspace_.pieces);
  }

  void run_panel(const Panel& panel, const Band& band, const SlotMap& slots, bool add) const {
    kernels_.pack[schedule_.call.layout](
        {tensors_.operand, slots, table_of(panel.results), workspace_.results, schedule_.result_plane_size});
    if (winograd_) {
      const int64_t length = band.vectors * kernels_.lanes;
      const Transform::Rows planes{workspace_.results, length, schedule_.result_plane_size};
      winograd_->spread_results({planes, planes, panel.channel_count, length, false});
    }
    Product product =
        schedule_.product(panel, workspace_, schedule_.panel_weights(scratch_, workspace_, panel, share_));
    product.add = add;
    for (const Tile& tile : panel.tiles)
      winograd_ ? correlate_at_points(product, tile, band) : correlate(product, tile, band);
  }

  void correlate(const Product& whole, const Tile& tile, const Band& band) const {
    Product product = whole;
    const int64_t chunks = ceil_div(band.vectors, correlate_vectors(kernels_));
    for (int64_t chunk = 0; chunk < chunks; ++chunk, product.add = true) {
      const int64_t first = part_start(band.vectors, chunks, chunk),
                    skip = first * kernels_.lanes * kernels_.real_bytes;
      product.vectors = part_start(band.vectors, chunks, chunk + 1) - first;
      product.sources = static_cast<const char*>(whole.sources) + skip;
      product.results = static_cast<char*>(whole.results) + skip;
      kernels_.correlate(product, tile);
    }
  }

  void correlate_at_points(const Product& whole, const Tile& tile, const Band& band) const {
    Tile alone = tile;
    alone.first_weight = 0;
    Product product = whole;
    product.weights = workspace_.tile_weights;
    product.add = false;
    for (const TapRange& point : schedule_.taps.phases) {
      product.taps = point;
      correlate(product, alone, band);
      product.results = static_cast<char*>(product.results) + band.vectors * kernels_.lanes * kernels_.real_bytes;
    }
    char* sums = schedule_.tile_weights(static_cast<char*>(whole.weights), tile);
    Transform back = schedule_.weight_transform(tile, sums, workspace_.tile_weights);
    back.add = whole.add;
    winograd_->collect_weights(back);
  }

  void finish(const Panel& panel) const {
    const Taps& taps = schedule_.filter_taps;
    char* sums = schedule_.panel_weights(scratch_, workspace_, panel, 0);
    for (int64_t share = 1; share < shares_; ++share) {
      kernels_.add(schedule_.panel_weights(scratch_, workspace_, panel, share), sums,
                   panel.weight_count * taps.live.size);
    }
    for (const Tile& tile : panel.tiles) {
      for (const UpdatItem& span : schedule_.tiling->updat_spans[tile.item]) {
        kernels_.unpack_weights(schedule_.grid, tile, span, taps, schedule_.tile_weights(sums, tile), tensors_.result);
      }
    }
  }

  const Schedule& schedule_;
  const Kernels& kernels_;
  const Bands& bands_;
  const Winograd* const winograd_;
  const Tensors& tensors_;
  const Scratch& scratch_;
  const Workspace workspace_;
  const int64_t shares_, share_;
  const Group& group_;
};

}  // namespace

void filter_gradient(const Schedule& schedule, const Tensors& tensors, const bs_threads* threads) {
  const Scratch scratch = schedule.lay_out(tensors.scratch);
  run_tasks(threads, schedule.choice.workers, schedule.task_count(),
            [&](int worker, int64_t task) { Task(schedule, tensors, scratch, worker, task).run(); });
}

}  // namespace blocksparse::cpu
