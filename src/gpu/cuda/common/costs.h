// The cost model of the kernels that walk the plan's image tiles.
#pragma once

#include "gpu/cuda/common/rates.h"

namespace blocksparse::cuda {

constexpr double kGatheredElementCycles = 0.25;  // for an element that no copy of 16 bytes brings

// A family first adds up the `cycles` of all its thread blocks, and then calls `spread_over_device`.
class TiledCandidate : public Candidate {
 public:
  TiledCandidate(const Request& asked, const Kernel& offered);

  const Request request;
  const ChannelGrid& grid;
  const ImageGrid& image;
  const int64_t element_size, taps, phases;
  const int64_t tiles;      // of the whole batch
  const int64_t positions;  // of a tile

  int64_t thread_blocks = 0;
  // The filter gradient is a split-K product: each split of the tiles has `partial_count` sums of its own.
  int64_t tiles_in_split = 0, partial_count = 0;

 protected:
  // Makes enough splits to fill the device once, within a bound on their partial sums.
  void split_tiles(int64_t thread_blocks_in_split, int64_t resident);
  // `resident` thread blocks of `warps` warps fit a multiprocessor.
  void spread_over_device(int64_t resident, int64_t warps);
  std::string explain_with(const std::string& details) const;
};

}  // namespace blocksparse::cuda
