// How direct convolution cuts up the result channels. This depends on the channel tables and the vector unit alone.
#pragma once

#include <vector>

#include "cpu/common/request.h"
#include "cpu/direct/kernels.h"

namespace blocksparse::cpu {

// Neighbouring result channels with all the tiles that compute them. They leave for the result tensor together.
struct ChannelRange {
  int32_t first_channel, channel_count;
  Table<RowTile> tiles;
  int64_t first_weight, weight_count;  // for one tap
  std::vector<ChannelWindow> sources, results;
};

// Consecutive ranges whose sources are packed together.
struct Group {
  int32_t first_range, range_count;
  std::vector<ChannelWindow> sources;
  int64_t source_count, weight_count;
};

// One way to cut the ranges into groups of about equal work.
struct Grouping {
  std::vector<Group> groups;
  int64_t source_count = 0, window_count = 0;  // over all groups
  int64_t most_sources = 0, most_weights = 0;  // in one group
};

struct RangeTiling {
  explicit RangeTiling(const Request& request);

  const std::shared_ptr<const RowTiling> rows;
  const std::vector<ChannelRange> ranges;
  std::vector<Grouping> groupings;                  // from one group to one for each range
  std::vector<std::vector<UpdatItem>> updat_spans;  // by forward item
  int32_t widest_range = 0;
  int64_t most_range_weights = 0;
  int64_t low_weight_count = 0;  // in tiles of kFoldedRows, for one tap
};

}  // namespace blocksparse::cpu
