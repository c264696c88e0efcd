// How the work is spread: over panels, over the thread blocks of each panel, and over the warps of a thread block.
#pragma once

#include <cstdint>
#include <vector>

namespace blocksparse::cuda::persistent {

// Boxes are filled with sectors, the 16 channels that a cache moves together. So they hold no sector that is not read.
constexpr int32_t kSectorChannels = 16;
constexpr int kSchedulers = 4;  // of a multiprocessor, each with a tensor core and every fourth warp

using Sectors = std::vector<int32_t>;  // ascending

struct Panel {
  int32_t place_of(int32_t sector) const;

  std::vector<int32_t> members;  // ascending
  Sectors sectors;               // that they read
};

// Panels of `size` members that share as many sectors as a greedy search finds. Ties go to the members' own order.
std::vector<Panel> gather_panels(const std::vector<Sectors>& of_members, int32_t size);

// The warp of each task. It evens out the schedulers first, and then their warps.
std::vector<int32_t> deal_tasks(const std::vector<double>& costs, int32_t warps);

// Each panel gets thread blocks in proportion to its work, so that all pass over the image at the same pace and share
// what the second-level cache holds.
struct BlockShares {
  BlockShares(const std::vector<double>& cycles_of_tile, int64_t tiles, int32_t multiprocessors);

  std::vector<int32_t> blocks;  // of each panel
  int32_t total = 0;
  double cycles = 0;  // until the last has ended
};

}  // namespace blocksparse::cuda::persistent
