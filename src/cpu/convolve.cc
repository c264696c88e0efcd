// The forward pass, and the input gradient, which is the same on the transposed tables. A task packs one band of a
// group's sources, then takes each panel through it a chunk of a few vectors at a time.

#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace blocksparse::cpu {
namespace {

class Task {
 public:
  Task(const Schedule& schedule, const Tensors& tensors, const Scratch& scratch, bool relu, int worker, int64_t task)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        bands_(schedule.bands),
        winograd_(schedule.winograd),
        tensors_(tensors),
        scratch_(scratch),
        workspace_(schedule.workspace(scratch, worker)),
        relu_(relu),
        group_(schedule.choice.grouping->groups[task / bands_.count()]),
        band_(bands_[task % bands_.count()]),
        chunks_(ceil_div(band_.vectors, kernels_.multiply_vectors)),
        phases_together_(winograd_ ? winograd_->size.results : 1),
        rotation_(int64_t{worker} * group_.panel_count / schedule.choice.workers) {}

  void run() const {
    schedule_.pack_sources(tensors_.source, band_, group_, workspace_);
    std::array<int32_t, 3> phase;
    for (phase[0] = 0; phase[0] < bands_.image[0].row.result_step; ++phase[0]) {
      for (phase[1] = 0; phase[1] < bands_.image[1].row.result_step; phase[1] += phases_together_) {
        for (phase[2] = 0; phase[2] < bands_.image[2].row.result_step; ++phase[2]) {
          map_chunks(phase);
          for (int32_t turn = 0; turn < group_.panel_count; ++turn) run_panel(turn, bands_.taps_of(phase));
        }
      }
    }
  }

 private:
  // Threads that begin the same group start at different panels, and so share the packing of its weights.
  int32_t panel_in(int32_t turn) const { return group_.first_panel + (turn + rotation_) % group_.panel_count; }

  // Chunks are full, except that a last one of one vector takes another from the one before.
  int64_t chunk_start(int64_t chunk) const {
    if (chunk == chunks_) return band_.vectors;
    const int64_t start = chunk * kernels_.multiply_vectors;
    return chunk > 0 && band_.vectors - start == 1 ? start - 1 : start;
  }

  void map_chunks(std::array<int32_t, 3> phase) const {
    Piece* pieces = workspace_.pieces;
    for (int32_t row = 0; row < phases_together_; ++row, ++phase[1]) {
      int64_t* offsets = workspace_.offsets + row * band_.vectors * kernels_.lanes;
      bands_.map_results(band_, phase, schedule_.result_strides, offsets);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const int64_t first = chunk_start(chunk);
        SlotMap& slots = workspace_.chunks[chunk * phases_together_ + row];
        slots =
            schedule_.slot_map(offsets + first * kernels_.lanes, chunk_start(chunk + 1) - first, false, false, pieces);
        pieces += slots.piece_count;
      }
    }
  }

  void run_panel(int32_t turn, TapRange taps) const {
    const Panel &panel = schedule_.tiling->panels[panel_in(turn)],
                &next_panel = schedule_.tiling->panels[panel_in(turn + 1)];
    Product product =
        schedule_.product(panel, workspace_, packed_weights(panel, scratch_.panel_states[panel_in(turn)]));
    product.taps = taps;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const SlotMap* slots = workspace_.chunks + chunk * phases_together_;
      product.vectors = slots->vectors;
      product.sources = workspace_.sources + chunk_start(chunk) * kernels_.lanes * kernels_.real_bytes;
      for (const Tile& tile : panel.tiles)
        winograd_ ? multiply_at_points(product, tile) : kernels_.multiply(product, tile);

      const bool is_last = chunk == chunks_ - 1;
      const SlotMap* next_slots = is_last ? workspace_.chunks : slots + phases_together_;
      for (int32_t row = 0; row < phases_together_; ++row) {
        kernels_.unpack[schedule_.call.layout](
            {tensors_.result, slots[row], panel.first_channel, panel.channel_count,
             workspace_.results + row * schedule_.result_row_size * kernels_.real_bytes, schedule_.result_plane_size,
             tensors_.epilogue.bias, relu_, next_slots[row], (is_last ? next_panel : panel).first_channel});
      }
    }
  }

  // A tile's points stay in the first-level cache until they are collected.
  void multiply_at_points(const Product& whole, const Tile& tile) const {
    static constexpr int32_t kRowNumbers[kPartRows] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int64_t length = whole.vectors * kernels_.lanes, real = kernels_.real_bytes;
    Tile renumbered = tile;
    renumbered.results = kRowNumbers;
    Product product = whole;
    product.first_channel = 0;
    product.result_plane_size = length;
    product.results = workspace_.tile_results;
    for (const TapRange& point : schedule_.taps.phases) {
      product.taps = point;
      kernels_.multiply(product, renumbered);
      product.results = static_cast<char*>(product.results) + tile.rows * length * real;
    }
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Transform::Rows points{workspace_.tile_results + row * length * real, tile.rows * length, 0};
      char* plane = workspace_.results + (tile.results[row] - whole.first_channel) * whole.result_plane_size * real;
      winograd_->collect_results({points, {plane, schedule_.result_row_size, 0}, 1, length, false});
    }
  }

  char* packed_weights(const Panel& panel, std::atomic<int32_t>& state) const {
    char* weights = schedule_.panel_weights(scratch_, workspace_, panel, 0);
    const auto pack = [&] { pack_weights(panel, weights); };
    schedule_.choice.has_own_weights ? pack() : do_once(state, pack);
    return weights;
  }

  void pack_weights(const Panel& panel, char* weights) const {
    for (const Tile& tile : panel.tiles) {
      char* to = schedule_.tile_weights(weights, tile);
      kernels_.pack_weights(schedule_.grid, tile, schedule_.filter_taps, tensors_.operand,
                            winograd_ ? workspace_.tile_weights : to);
      if (winograd_) winograd_->spread_weights(schedule_.weight_transform(tile, workspace_.tile_weights, to));
    }
  }

  const Schedule& schedule_;
  const Kernels& kernels_;
  const Bands& bands_;
  const Winograd* const winograd_;
  const Tensors& tensors_;
  const Scratch& scratch_;
  const Workspace workspace_;
  const bool relu_;
  const Group& group_;
  const Band band_;
  const int64_t chunks_;
  const int32_t phases_together_, rotation_;
};

}  // namespace

void convolve(const Schedule& schedule, const Tensors& tensors, bool relu, const bs_threads* threads) {
  const Scratch scratch = schedule.lay_out(tensors.scratch);
  run_tasks(threads, schedule.choice.workers, schedule.task_count(),
            [&](int worker, int64_t task) { Task(schedule, tensors, scratch, relu, worker, task).run(); });
}

}  // namespace blocksparse::cpu
