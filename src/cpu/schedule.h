// The passes that run on planes: what their tasks share.
#pragma once

#include <atomic>
#include <string>

#include "cpu/choose.h"
#include "cpu/isa.h"
#include "cpu/pass.h"

namespace blocksparse::cpu {

// One thread's scratch.
struct Workspace {
  char *sources, *results;
  char* weights;                      // of one panel
  char *tile_weights, *tile_results;  // on their way to or from Winograd's points
  int64_t* offsets;
  Piece* pieces;
  SlotMap* chunks;
};

struct Scratch {
  std::atomic<int32_t>* panel_states;
  char* weights;  // for the filter gradient, one set for each share
  char* workspaces;
};

class Schedule final : public Pass {
 public:
  Schedule(const bs_plan& plan, const Problem& call, const Isa& isa, std::shared_ptr<const ChannelTiling> tiling,
           Choice choice);

  size_t scratch_bytes() const override;
  void run(const Tensors& tensors, const bs_threads* threads) const override;
  std::string explain() const override;

  int64_t task_count() const { return choice.grouping->groups.size() * choice.shares; }

  Scratch lay_out(void* memory) const;
  Workspace workspace(const Scratch& scratch, int worker) const;

  void pack_sources(const void* tensor, const Band& band, const Group& group, const Workspace& workspace) const;
  // Slots whose offsets have been mapped. For channels first this cuts them into `pieces`.
  SlotMap slot_map(const int64_t* offsets, int64_t vectors, bool of_sources, bool cover_padding, Piece* pieces) const;
  Product product(const Panel& panel, const Workspace& workspace, char* weights) const;

  // The weights of a panel in the given share, and of a tile among those of its panel.
  char* panel_weights(const Scratch& scratch, const Workspace& workspace, const Panel& panel, int64_t share) const;
  char* tile_weights(char* of_panel, const Tile& tile) const;
  // From a tile's weights in the order of the filter to those of Winograd's points, or back for the filter gradient.
  Transform weight_transform(const Tile& tile, char* of_filter, char* of_points) const;

  const Problem call;
  const Isa& isa;
  const Kernels& kernels;
  const ChannelGrid& grid;
  const std::shared_ptr<const ChannelTiling> tiling;
  const Choice choice;
  const Bands& bands;
  const Winograd* const winograd;
  const Taps taps;  // that the products step through
  const std::vector<int32_t> every_tap;
  const TapRange every_tap_range;
  const Taps filter_taps;  // that are packed: the same, but for Winograd's algorithm
  const TensorStrides source_strides, result_strides;
  // A plane of results has a row of slots for each phase or point of Winograd's algorithm, or else one.
  const int64_t source_plane_size, result_row_size, result_plane_size;

 private:
  void fill_source_offsets();

  const int64_t stored_taps_;  // that a panel's weights have
  const bool flips_taps_;
  std::vector<int32_t> source_offsets_;
  // In bytes, and whole cache lines.
  int64_t states_bytes_, share_bytes_;
  Sections workspace_;  // the members of Workspace
};

// The forward pass and the input gradient.
void convolve(const Schedule& schedule, const Tensors& tensors, bool relu, const bs_threads* threads);
void filter_gradient(const Schedule& schedule, const Tensors& tensors, const bs_threads* threads);

}  // namespace blocksparse::cpu
