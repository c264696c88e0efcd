// A direction's work items as the strips of the in-place kernels. This depends on the channel tables and the vector
// unit alone.
#pragma once

#include "core/arithmetic.h"
#include "cpu/channel_tiling.h"

namespace blocksparse::cpu {

struct StripTiling {
  // Has no strips where the map suits neither kind.
  StripTiling(const ChannelGrid& grid, std::shared_ptr<const ChannelTiling> register_tiles, const Kernels& kernels);

  int64_t weights_of(const Strip& strip) const { return strip.feeds * round_up(strip.channel_count, lanes); }

  const std::shared_ptr<const ChannelTiling> tiling;
  const int32_t lanes;
  bool is_diagonal = false;
  std::vector<Strip> strips;
  int64_t weight_count = 0;              // for one tap
  std::vector<std::vector<Tile>> tiles;  // of each wide strip, through which its weights are packed
  std::vector<int32_t> pairs;            // of each weight of the diagonal strips

 private:
  bool find_diagonal(const ChannelGrid& grid);
  void find_wide(int32_t most_channels);
  void add(Strip strip);
};

}  // namespace blocksparse::cpu
