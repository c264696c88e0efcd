// The tiles of 2-D Winograd, and the ways to group them.
#pragma once

#include "cpu/common/request.h"
#include "cpu/common/vector_tiles.h"

namespace blocksparse::cpu {

// Consecutive tiles whose sources are transformed together.
struct TileGroup {
  int32_t first_tile, tile_count;
  std::vector<int32_t> windows;  // the vectors of source channels that they read, ascending
};

struct TileGrouping {
  std::vector<TileGroup> groups;
  int64_t window_count = 0;                    // over all groups
  int64_t most_windows = 0, most_weights = 0;  // in one group
};

struct PatchTiling : VectorTiling {
  explicit PatchTiling(const Request& request);

  bool is_folded() const { return !halves.empty(); }
  std::string describe() const;

  std::vector<TileGrouping> groupings;  // from one group to one for each tile
  std::vector<VectorTile> halves;       // two for each folded tile; the second may be empty

 private:
  void fold();
  TileGrouping group(int64_t least_weights) const;

  std::vector<int32_t> paired_feeds_;  // the first of each pair
};

}  // namespace blocksparse::cpu
