// All that a call on the CPU needs besides its tensors, worked out once for each batch size and thread count.
#pragma once

#include <atomic>
#include <string>

#include "cpu/choose.h"
#include "cpu/isa.h"

namespace blocksparse::cpu {

// One thread's scratch.
struct Workspace {
  char *sources, *results;
  int64_t* offsets;
  Piece* pieces;
  SlotMap* chunks;
};

struct Scratch {
  std::atomic<int32_t>* panel_states;
  char* weights;  // for the filter gradient, one set for each share
  char* workspaces;
};

class Schedule {
 public:
  static std::shared_ptr<const Schedule> of(const bs_plan& plan, const bs_call& call, int32_t threads);
  Schedule(const bs_plan& plan, const bs_call& call, const Isa& isa, int32_t threads);

  std::string explain() const;
  int64_t task_count() const { return choice.grouping->groups.size() * choice.shares; }

  size_t scratch_bytes() const;
  Scratch lay_out(void* memory) const;
  Workspace workspace(const Scratch& scratch, int worker) const;

  void pack_sources(const void* tensor, const Band& band, const Group& group, const Workspace& workspace) const;
  // Slots whose offsets have been mapped. For channels first this cuts them into `pieces`.
  SlotMap slot_map(const int64_t* offsets, int64_t vectors, bool of_sources, bool cover_padding, Piece* pieces) const;
  Product product(const Panel& panel, const Workspace& workspace, char* weights) const;

  const bs_call call;
  const Isa& isa;
  const Kernels& kernels;
  const ChannelGrid& grid;
  const std::shared_ptr<const ChannelTiling> tiling;
  const Choice choice;
  const Bands& bands;
  const Taps taps;
  const TensorStrides source_strides, result_strides;
  const int64_t source_plane_size, result_plane_size;
  const int64_t weight_bytes;

 private:
  void fill_source_offsets();

  std::vector<int32_t> source_offsets_;
  // Sizes in bytes, in whole cache lines.
  int64_t states_bytes_, sources_bytes_, results_bytes_, offsets_bytes_, pieces_bytes_, workspace_bytes_;
};

// Where part `index` starts when `count` things are cut into `parts` nearly equal ones.
inline int64_t part_start(int64_t count, int64_t parts, int64_t index) {
  return count / parts * index + std::min(index, count % parts);
}

// The forward pass and the input gradient.
void convolve(const Schedule& schedule, const bs_tensors& tensors, bool relu, const bs_threads* threads);
void filter_gradient(const Schedule& schedule, const bs_tensors& tensors, const bs_threads* threads);

}  // namespace blocksparse::cpu
