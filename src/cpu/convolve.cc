// The forward pass, and the input gradient, which is the same on the transposed tables. A task packs one band of a
// group's sources, then takes each panel through it a few vectors at a time.
#include <thread>

#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace blocksparse::cpu {
namespace {

enum PanelState { kUnpacked, kPacking, kPacked };

class Convolution {
 public:
  Convolution(const Schedule& schedule, const bs_tensors& tensors, bool relu)
      : schedule_(schedule),
        kernels_(schedule.kernels),
        tensors_(tensors),
        relu_(relu),
        scratch_(schedule.lay_out(tensors.scratch)) {}

  void run_task(int worker, int64_t task) const {
    const Bands& bands = schedule_.bands;
    const Workspace workspace = schedule_.workspace(scratch_, worker);
    const Group& group = schedule_.choice.grouping->groups[task / bands.count()];
    const Band band = bands[task % bands.count()];
    schedule_.pack_sources(tensors_.source, band, group, workspace);

    // Threads that begin the same group start at different panels, and so share the packing of its weights.
    const int32_t rotation = int64_t{worker} * group.panel_count / schedule_.choice.workers;
    std::array<int32_t, 3> phase;
    for (phase[0] = 0; phase[0] < bands.image[0].row.result_step; ++phase[0]) {
      for (phase[1] = 0; phase[1] < bands.image[1].row.result_step; ++phase[1]) {
        for (phase[2] = 0; phase[2] < bands.image[2].row.result_step; ++phase[2]) {
          run_phase(band, phase, group, rotation, workspace);
        }
      }
    }
  }

 private:
  void run_phase(const Band& band, const std::array<int32_t, 3>& phase, const Group& group, int32_t rotation,
                 const Workspace& workspace) const {
    schedule_.bands.map_results(band, phase, schedule_.result_strides, workspace.offsets);
    const int64_t chunks = ceil_div(band.vectors, kernels_.multiply_vectors);
    Piece* pieces = workspace.pieces;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t first = chunk_start(band.vectors, chunks, chunk),
                    end = chunk_start(band.vectors, chunks, chunk + 1);
      workspace.chunks[chunk] =
          schedule_.slot_map(workspace.offsets + first * kernels_.lanes, end - first, false, false, pieces);
      pieces += workspace.chunks[chunk].piece_count;
    }

    for (int32_t turn = 0; turn < group.panel_count; ++turn) {
      const int32_t index = group.first_panel + (turn + rotation) % group.panel_count;
      const Panel& panel = schedule_.tiling->panels[index];
      pack_weights_once(panel, scratch_.panel_states[index]);
      Product product = schedule_.product(panel, workspace, scratch_.weights);
      product.taps = schedule_.bands.taps_of(phase);
      for (const SlotMap& slots : Table<SlotMap>{workspace.chunks, chunks}) {
        product.vectors = slots.vectors;
        product.sources = workspace.sources + (slots.offsets - workspace.offsets) * kernels_.real_bytes;
        kernels_.multiply(product);
        kernels_.unpack[schedule_.call.layout]({tensors_.result, slots, panel.first_channel, panel.channel_count,
                                                workspace.results, schedule_.result_plane_size, tensors_.bias, relu_});
      }
    }
  }

  // Chunks are full, except that the last two share what is left if the last would be very short.
  int64_t chunk_start(int64_t vectors, int64_t chunks, int64_t chunk) const {
    if (chunk == chunks) return vectors;
    const int64_t start = chunk * kernels_.multiply_vectors;
    return chunk > 0 && vectors - start == 1 ? start - 1 : start;
  }

  // Weights are packed by the first task that needs them, which then finds them in its cache.
  void pack_weights_once(const Panel& panel, std::atomic<int32_t>& state) const {
    int32_t seen = state.load(std::memory_order_acquire);
    if (seen == kUnpacked && state.compare_exchange_strong(seen, kPacking)) {
      for (const Tile& tile : panel.tiles) {
        kernels_.pack_weights(schedule_.grid, tile, schedule_.taps, tensors_.operand, scratch_.weights);
      }
      state.store(kPacked, std::memory_order_release);
    }
    while (state.load(std::memory_order_acquire) != kPacked) std::this_thread::yield();
  }

  const Schedule& schedule_;
  const Kernels& kernels_;
  const bs_tensors& tensors_;
  const bool relu_;
  const Scratch scratch_;
};

}  // namespace

void convolve(const Schedule& schedule, const bs_tensors& tensors, bool relu, const bs_threads* threads) {
  const Convolution convolution(schedule, tensors, relu);
  run_tasks(threads, schedule.choice.workers, schedule.task_count(),
            [&](int worker, int64_t task) { convolution.run_task(worker, task); });
}

}  // namespace blocksparse::cpu
