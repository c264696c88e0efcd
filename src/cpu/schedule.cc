#include "cpu/schedule.h"

#include "core/arithmetic.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kLine = 64;

TensorStrides strides_of(const bs_call& call, int64_t channels, const ImageGrid& image, int32_t AxisRow::* size) {
  return {call.layout == BS_CHANNELS_LAST, channels, {image.axes[0].*size, image.axes[1].*size, image.axes[2].*size}};
}

}  // namespace

std::shared_ptr<const Schedule> Schedule::of(const bs_plan& plan, const bs_call& call, int32_t threads) {
  const Isa& isa = current_isa();
  const Cache::Key key{call.pass, call.dtype, call.layout, call.batch, reinterpret_cast<intptr_t>(&isa), threads};
  return plan.cache.get<Schedule>(key, plan, call, isa, threads);
}

Schedule::Schedule(const bs_plan& plan, const bs_call& the_call, const Isa& the_isa, int32_t threads)
    : call(the_call),
      isa(the_isa),
      kernels(isa.kernels[call.dtype]),
      grid(plan.channel_grid(call.pass)),
      tiling(plan.channels->cache.get<ChannelTiling>({grid.forward, kernels.lanes, kernels.tile_rows}, *plan.channels,
                                                     grid, kernels)),
      choice(choose(*tiling, plan.image_grid(call.pass), kernels, call, threads)),
      bands(choice.bands),
      taps(bands.taps()),
      source_strides(strides_of(call, grid.source_channels, plan.image_grid(call.pass), &AxisRow::source_size)),
      result_strides(strides_of(call, grid.result_channels, plan.image_grid(call.pass), &AxisRow::result_size)),
      source_plane_size(plane_size_for(bands.shape.boxes * bands.shape.box_size, kernels)),
      result_plane_size(plane_size_for(
          (call.pass == BS_UPDAT ? bands.shape.result_vectors : kernels.multiply_vectors) * kernels.lanes, kernels)),
      weight_bytes(round_up(tiling->weight_count * taps.live.size * kernels.real_bytes, kLine)) {
  fill_source_offsets();
  const int64_t slots = std::max<int64_t>(bands.shape.boxes, 1) * bands.shape.box_size;
  states_bytes_ = round_up(tiling->panels.size() * sizeof(int32_t), kLine);
  sources_bytes_ = std::max<int64_t>(choice.grouping->most_sources, 1) * source_plane_size * kernels.real_bytes;
  results_bytes_ = tiling->widest_panel * result_plane_size * kernels.real_bytes;
  offsets_bytes_ = round_up(slots * sizeof(int64_t), kLine);
  pieces_bytes_ = call.layout == BS_CHANNELS_FIRST ? round_up(slots * sizeof(Piece), kLine) : 0;
  const int64_t chunks_bytes = round_up(bands.shape.result_vectors * sizeof(SlotMap), kLine);
  workspace_bytes_ = sources_bytes_ + results_bytes_ + offsets_bytes_ + pieces_bytes_ + chunks_bytes;
}

void Schedule::fill_source_offsets() {
  source_offsets_.resize(tiling->feed_channels.size() * taps.live.size);
  std::vector<int32_t> plane_of(grid.source_channels);
  for (const Group& group : choice.grouping->groups) {
    int32_t plane = 0;
    for (const ChannelWindow& window : group.sources) {
      for (uint32_t mask = window.mask; mask; mask &= mask - 1) {
        plane_of[window.first_channel + __builtin_ctz(mask)] = plane++;
      }
    }
    for (const Panel& panel : table_of(tiling->panels).slice(group.first_panel, group.panel_count)) {
      for (const Tile& tile : panel.tiles) {
        if (tile.first_row > 0) continue;  // the tiles of an item share their offsets
        int32_t* offset = source_offsets_.data() + tile.first_feed * taps.live.size;
        for (const TapRange& phase : taps.phases) {
          for (int32_t channel : table_of(tiling->feed_channels).slice(tile.first_feed, tile.feeds)) {
            for (int64_t slot : table_of(bands.tap_slots).slice(phase.first, phase.count)) {
              *offset++ = plane_of[channel] * source_plane_size + slot;
            }
          }
        }
      }
    }
  }
}

size_t Schedule::scratch_bytes() const {
  const int64_t weight_sets = call.pass == BS_UPDAT ? choice.shares : 1;
  return kLine + states_bytes_ + weight_sets * weight_bytes + choice.workers * workspace_bytes_;
}

Scratch Schedule::lay_out(void* memory) const {
  char* start = static_cast<char*>(memory) + (kLine - reinterpret_cast<uintptr_t>(memory) % kLine);
  auto* states = reinterpret_cast<std::atomic<int32_t>*>(start);
  for (size_t panel = 0; panel < tiling->panels.size(); ++panel) new (states + panel) std::atomic<int32_t>(0);
  char* workspaces = start + states_bytes_;
  return {states, workspaces + choice.workers * workspace_bytes_, workspaces};
}

Workspace Schedule::workspace(const Scratch& scratch, int worker) const {
  char* sources = scratch.workspaces + worker * workspace_bytes_;
  char* results = sources + sources_bytes_;
  char* offsets = results + results_bytes_;
  char* pieces = offsets + offsets_bytes_;
  return {sources, results, reinterpret_cast<int64_t*>(offsets), reinterpret_cast<Piece*>(pieces),
          reinterpret_cast<SlotMap*>(pieces + pieces_bytes_)};
}

SlotMap Schedule::slot_map(const int64_t* offsets, int64_t vectors, bool of_sources, bool cover_padding,
                           Piece* pieces) const {
  const AxisRow& row = bands.image[2].row;
  SlotMap slots{offsets,
                static_cast<int32_t>(vectors),
                pieces,
                0,
                of_sources ? row.source_step : row.result_step,
                (of_sources ? source_strides : result_strides).channel};
  if (call.layout == BS_CHANNELS_FIRST) {
    slots.piece_count = cut_pieces(offsets, vectors * kernels.lanes, slots.step, kernels.lanes, cover_padding, pieces);
  }
  return slots;
}

void Schedule::pack_sources(const void* tensor, const Band& band, const Group& group,
                            const Workspace& workspace) const {
  bands.map_sources(band, source_strides, workspace.offsets);
  const int64_t vectors = bands.shape.boxes * bands.shape.box_size / kernels.lanes;
  kernels.pack[call.layout]({tensor, slot_map(workspace.offsets, vectors, true, true, workspace.pieces),
                             table_of(group.sources), workspace.sources, source_plane_size});
}

Product Schedule::product(const Panel& panel, const Workspace& workspace, char* weights) const {
  const int32_t live = taps.live.size;
  return {panel.tiles,
          live,
          {0, live},
          0,
          workspace.sources,
          source_offsets_.data(),
          weights,
          workspace.results,
          result_plane_size,
          panel.first_channel,
          false};
}

std::string Schedule::explain() const {
  return join(pass_name(call.pass), " on ", isa.name, ": ", tiling->tiles.size(), " register tiles in ",
              tiling->panels.size(), " panels and ", choice.grouping->groups.size(), " groups; ", bands.count(),
              " bands of ", bands.shape.samples, " samples by ", bands.axes[0].length, "x", bands.axes[1].length, "x",
              bands.axes[2].length, " positions, in ", bands.shape.result_vectors, " vectors from ", bands.shape.boxes,
              " boxes; ", task_count(), " tasks on ", choice.workers, " threads; ", scratch_bytes(),
              " bytes of scratch");
}

}  // namespace blocksparse::cpu
