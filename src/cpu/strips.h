// A direction's work items as the strips of the in-place kernels. This depends on the channel tables and the vector
// unit alone.
#pragma once

#include "core/arithmetic.h"
#include "cpu/channel_tiling.h"

namespace blocksparse::cpu {

// A range of strips whose sources are transformed together.
struct StripGroup {
  int32_t first_strip, strip_count;
  std::vector<int32_t> windows;  // the vectors of source channels that they read, ascending
};

struct StripGrouping {
  std::vector<StripGroup> groups;
  int64_t window_count = 0;                    // over all groups
  int64_t most_windows = 0, most_weights = 0;  // in one group
};

// Whether a strip's feeds are pairs of an even channel and the next.
bool has_paired_feeds(const Strip& strip);

struct StripTiling {
  // Has no strips where the map suits neither kind. Those for patches are always wide.
  StripTiling(const ChannelGrid& grid, std::shared_ptr<const ChannelTiling> register_tiles, const Kernels& kernels,
              bool for_patches);

  int64_t weights_of(const Strip& strip) const { return strip.feeds * round_up(strip.channel_count, lanes); }

  const std::shared_ptr<const ChannelTiling> tiling;
  const int32_t lanes;
  bool is_diagonal = false, has_dot_products = false;
  std::vector<Strip> strips;
  int64_t weight_count = 0;              // for one tap
  std::vector<int32_t> pairs;            // of each weight of the diagonal strips
  std::vector<StripGrouping> groupings;  // for patches, from one group to one for each strip
  std::vector<Strip> halves;             // two for each strip, if these are folded

 private:
  bool find_diagonal(const ChannelGrid& grid);
  void find_wide(int32_t most_channels);
  void fold();
  void add(Strip strip);
  StripGrouping group(int64_t least_weights) const;

  std::vector<int32_t> paired_feeds_;  // the first of each pair
};

}  // namespace blocksparse::cpu
