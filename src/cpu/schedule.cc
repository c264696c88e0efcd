#include "cpu/schedule.h"

#include "core/arithmetic.h"

namespace blocksparse::cpu {
namespace {

TensorStrides strides_of(const Problem& call, int64_t channels, const ImageGrid& image, int32_t AxisRow::* size) {
  return {call.layout == BS_CHANNELS_LAST, channels, {image.axes[0].*size, image.axes[1].*size, image.axes[2].*size}};
}

}  // namespace

Schedule::Schedule(const bs_plan& plan, const Problem& the_call, const Isa& the_isa,
                   std::shared_ptr<const ChannelTiling> the_tiling, Choice the_choice)
    : call(the_call),
      isa(the_isa),
      kernels(isa.kernels[call.dtype]),
      grid(plan.channel_grid(call.pass)),
      tiling(std::move(the_tiling)),
      choice(std::move(the_choice)),
      bands(choice.bands),
      winograd(choice.winograd),
      taps(bands.taps()),
      every_tap(count_to(winograd ? plan.image.mpq.taps() : 0)),
      every_tap_range{0, static_cast<int32_t>(every_tap.size())},
      filter_taps(winograd ? Taps{every_tap_range.count, table_of(every_tap), {&every_tap_range, 1}, true} : taps),
      source_strides(strides_of(call, grid.source_channels, plan.image_grid(call.pass), &AxisRow::source_size)),
      result_strides(strides_of(call, grid.result_channels, plan.image_grid(call.pass), &AxisRow::result_size)),
      source_plane_size(plane_size_for(bands.shape.boxes * bands.shape.box_size, kernels)),
      result_row_size((call.pass == BS_UPDAT ? bands.shape.result_vectors : kernels.multiply_vectors) * kernels.lanes),
      result_plane_size(plane_size_for(result_row_size * (!winograd               ? 1
                                                          : call.pass == BS_UPDAT ? winograd->size.points()
                                                                                  : winograd->size.results),
                                       kernels)),
      stored_taps_((call.pass == BS_UPDAT ? filter_taps : taps).live.size),
      flips_taps_(winograd && AxisTaps(plan.image_grid(call.pass), 1).taps[0].offset > bands.image[1].taps[0].offset) {
  fill_source_offsets();

  const int64_t real = kernels.real_bytes, phases = winograd ? winograd->size.results : 1;

  const int64_t slots = std::max<int64_t>(bands.shape.boxes, 1) * bands.shape.box_size;
  workspace_ = {
      std::max<int64_t>(choice.grouping->most_sources, 1) * source_plane_size * real,
      tiling->widest_panel * result_plane_size * real,
      choice.has_own_weights ? tiling->most_panel_weights * stored_taps_ * real : 0,
      winograd ? tiling->most_tile_weights * taps.live.size * real : 0,
      winograd && call.pass != BS_UPDAT ? kernels.tile_rows * winograd->size.points() * result_row_size * real : 0,
      (slots + kernels.multiply_vectors * kernels.lanes) * int64_t{sizeof(int64_t)},  // prefetches look a chunk ahead
      call.layout == BS_CHANNELS_FIRST ? slots * int64_t{sizeof(Piece)} : 0,
      bands.shape.result_vectors * phases * int64_t{sizeof(SlotMap)},
  };
  states_bytes_ = round_up(tiling->panels.size() * sizeof(int32_t), kCacheLine);
  share_bytes_ = choice.has_own_weights ? 0 : round_up(tiling->weight_count * stored_taps_ * real, kCacheLine);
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
        if (!starts_part(tile)) continue;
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
  return kCacheLine + states_bytes_ + weight_sets * share_bytes_ + choice.workers * workspace_.bytes();
}

void Schedule::run(const Tensors& tensors, const bs_threads* threads) const {
  call.pass == BS_UPDAT ? filter_gradient(*this, tensors, threads)
                        : convolve(*this, tensors, tensors.epilogue.activation == BS_RELU, threads);
}

Scratch Schedule::lay_out(void* memory) const {
  std::atomic<int32_t>* states = make_counters(memory, tiling->panels.size());
  char* workspaces = reinterpret_cast<char*>(states) + states_bytes_;
  return {states, workspaces + choice.workers * workspace_.bytes(), workspaces};
}

Workspace Schedule::workspace(const Scratch& scratch, int worker) const {
  const auto at = [&](int member) {
    return scratch.workspaces + worker * workspace_.bytes() + workspace_.start(member);
  };
  return {at(0),
          at(1),
          at(2),
          at(3),
          at(4),
          reinterpret_cast<int64_t*>(at(5)),
          reinterpret_cast<Piece*>(at(6)),
          reinterpret_cast<SlotMap*>(at(7))};
}

char* Schedule::panel_weights(const Scratch& scratch, const Workspace& workspace, const Panel& panel,
                              int64_t share) const {
  if (choice.has_own_weights) return workspace.weights;
  return scratch.weights + share * share_bytes_ + panel.first_weight * stored_taps_ * kernels.real_bytes;
}

char* Schedule::tile_weights(char* of_panel, const Tile& tile) const {
  return of_panel + tile.first_weight * stored_taps_ * kernels.real_bytes;
}

Transform Schedule::weight_transform(const Tile& tile, char* of_filter, char* of_points) const {
  const int64_t length = bands.image[2].taps.size() * tile.rows, parts = bands.image[0].taps.size() * tile.feeds;
  const int64_t height = winograd->size.taps, first_row = flips_taps_ ? height - 1 : 0;
  const Transform::Rows filter{of_filter + first_row * length * kernels.real_bytes, flips_taps_ ? -length : length,
                               height * length};
  const Transform::Rows points{of_points, parts * length, length};
  return call.pass == BS_UPDAT ? Transform{points, filter, parts, length, false}
                               : Transform{filter, points, parts, length, false};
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
  if (!winograd) return;
  const int64_t row_size = bands.axes[2].segments.size() * bands.shape.box_size;
  const Transform::Rows planes{workspace.sources, row_size, source_plane_size};
  winograd->spread_sources({planes, planes, group.source_count, row_size, false});
}

Product Schedule::product(const Panel& panel, const Workspace& workspace, char* weights) const {
  const int32_t live = taps.live.size;
  return {live,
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
  const std::string algorithm =
      winograd ? join(" by Winograd's F(", winograd->size.results, ", ", winograd->size.taps, ")") : " on planes";
  return join(pass_name(call.pass), " on ", isa.name, algorithm, ": ", tiling->tiles.size(), " register tiles in ",
              tiling->panels.size(), " panels and ", choice.grouping->groups.size(), " groups; ", bands.count(),
              " bands of ", bands.shape.samples, " samples by ", bands.axes[0].length, "x", bands.axes[1].length, "x",
              bands.axes[2].length, " positions, in ", bands.shape.result_vectors, " vectors from ", bands.shape.boxes,
              " boxes; ", task_count(), " tasks on ", choice.workers, " threads",
              choice.has_own_weights ? " with weights of their own; " : "; ", scratch_bytes(), " bytes of scratch");
}

}  // namespace blocksparse::cpu
