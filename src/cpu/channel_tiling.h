// A direction's work items, arranged for the CPU. This depends on the channel tables and the vector unit alone.
//
// An item is cut into parts, and those into register tiles. A panel is a range of result channels with all the tiles
// that compute them: it leaves for the result tensor in one piece. A group is a range of panels whose sources are
// packed together.
#pragma once

#include <vector>

#include "core/plan.h"
#include "cpu/kernels.h"

namespace blocksparse::cpu {

constexpr int kPartRows = 16;

inline bool starts_part(const Tile& tile) { return tile.first_row % kPartRows == 0; }

struct Panel {
  int32_t first_channel, channel_count;
  Table<Tile> tiles;
  int64_t first_weight, weight_count;  // for one tap
  std::vector<ChannelWindow> sources, results;
};

struct Group {
  int32_t first_panel, panel_count;
  std::vector<ChannelWindow> sources;
  int64_t source_count, weight_count;
};

// One way to cut the panels into groups of about equal work.
struct Grouping {
  std::vector<Group> groups;
  int64_t source_count = 0, window_count = 0;  // over all groups
  int64_t most_sources = 0, most_weights = 0;  // in one group
};

struct ChannelTiling {
  ChannelTiling(const ChannelPlan& plan, const ChannelGrid& grid, const Kernels& kernels);

  std::vector<Tile> tiles;
  std::vector<int32_t> feed_channels;  // from Tile::first_feed on
  std::vector<int32_t> merged_feeds;
  std::vector<Panel> panels;
  std::vector<Grouping> groupings;                  // from one group to one for each panel
  std::vector<std::vector<UpdatItem>> updat_spans;  // by forward item
  int64_t weight_count = 0;                         // for one tap
  int32_t widest_panel = 0;
  int64_t most_panel_weights = 0, most_tile_weights = 0;
};

}  // namespace blocksparse::cpu
