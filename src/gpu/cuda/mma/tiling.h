// Deals the block rows of a BSR matrix out to warps and thread blocks. kernels.h defines the terms.
#pragma once

#include <vector>

#include "core/bsr.h"
#include "core/plan.h"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {

class MmaTiling {
 public:
  // For kMmaShapes[shape_index]. Cached on the plan.
  static std::shared_ptr<const MmaTiling> of(const ChannelPlan& plan, bool forward, ChannelOrder order,
                                             int shape_index);
  MmaTiling(std::shared_ptr<const BsrMatrix> matrix, int index);

  int64_t block_count() const { return first_blocks.back(); }
  int32_t block_entries() const { return BsrMatrix::kBlockEntries * shape.warp_rows; }
  int32_t most_sources() const;  // of a row tile
  // TiledBsr::pairs, which is as large as the packed filter and so is made only for the tiling that runs.
  std::vector<int32_t> pairs() const;

  const int shape_index;
  const MmaShape shape;
  std::vector<int32_t> channels;
  std::vector<ChannelVector> sources, results;
  std::vector<RowTile> row_tiles;
  std::vector<int32_t> first_blocks;  // of each warp tile, and then the end

 private:
  struct Range {
    int32_t first, end;
  };

  static std::vector<Range> cut(const std::vector<int32_t>& groups, int32_t most);
  ChannelVector vector_at(int32_t list, uint16_t mask) const;
  void add_row_tile(Table<Range> warp_tiles);

  const std::shared_ptr<const BsrMatrix> matrix_;
  std::vector<Range> rows_of_warp_tiles_;
};

// The thread blocks of the filter gradient, each with at most `vectors` sources.
struct JobList {
  JobList(const MmaTiling& tiling, int64_t taps, int32_t vectors);

  std::vector<Job> jobs;
  std::vector<WarpJob> warp_jobs;
};

}  // namespace blocksparse::cuda
