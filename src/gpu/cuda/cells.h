// A direction's work items, arranged for the tensor cores as a sparse matrix of cells (arguments.h has the terms).
// This depends on the channel tables alone.
#pragma once

#include <vector>

#include "core/plan.h"
#include "gpu/cuda/arguments.h"

namespace blocksparse::cuda {

// Channels go into octets as they lie in the tensor, which allows 16-byte copies. Or they are sorted by the blocks
// that they are in, which fills the cells of a scattered map but must gather its channels one by one.
enum class Order { kNatural, kSorted };

struct CellTiling {
  CellTiling(const ChannelPlan& plan, bool forward, Order order, int shape_index);

  // Cells::pairs, which is as large as the cells and so is made only for the tiling that runs.
  std::vector<int32_t> pairs() const;
  int32_t cell_entries() const { return 64 * shape.octets; }

  const ChannelGrid& grid;
  const MmaShape shape;
  std::vector<int32_t> channels;
  std::vector<Octet> sources, results;
  std::vector<Panel> panels;
  std::vector<int32_t> first_cells;  // of each strip, and then the end

 private:
  // A source octet. Where blocks hold the same pair, it comes again as another copy, so that no weights are added.
  using SourceKey = int64_t;
  using SourceKeys = std::vector<SourceKey>;

  template <typename Visit>
  void for_each_feed(Visit visit) const;
  void add_panel(const std::vector<std::vector<int32_t>>& strips, const std::vector<SourceKeys>& keys_of_result,
                 const std::vector<Octet>& source_octets, const std::vector<Octet>& result_octets);

  std::vector<int32_t> source_places_, result_places_;  // of each channel: its octet * 8 + its place there
  std::vector<int32_t> result_rows_;                    // of each result octet, in `results`
  SourceKeys cell_sources_;
};

// The blocks of the filter gradient, each with at most `octets` sources.
struct JobList {
  JobList(const CellTiling& tiling, int64_t taps, int32_t octets);

  std::vector<Job> jobs;
  std::vector<WarpJob> warp_jobs;
};

}  // namespace blocksparse::cuda
