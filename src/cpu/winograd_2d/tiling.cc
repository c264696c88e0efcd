#include "cpu/winograd_2d/tiling.h"

#include <algorithm>
#include <set>
#include <utility>

#include "cpu/common/parts.h"
#include "cpu/winograd_2d/kernels.h"

namespace blocksparse::cpu {

PatchTiling::PatchTiling(const Request& request) : VectorTiling(request.rows, request.common.lanes) {
  add_wide_tiles(kPatchVectors);
  if (tiles.empty()) return;
  fold();
  for (int64_t length : part_lengths(2 * tiles.size(), 1, kMaxIndex)) {
    TileGrouping grouping = group(double(weight_count) * length / (2 * tiles.size()));
    if (groupings.empty() || grouping.groups.size() > groupings.back().groups.size()) {
      groupings.push_back(std::move(grouping));
    }
  }
}

void PatchTiling::fold() {
  const auto is_half = [&](const VectorTile& tile) {
    return tile.channel_count == lanes / 2 && has_runs_of_feeds(tile, 2);
  };
  if (!std::all_of(tiles.begin(), tiles.end(), is_half)) return;
  // A folded tile stores one run of channels, so a half whose neighbour is not the next tile stays alone.
  for (const VectorTile& tile : std::exchange(tiles, {})) {
    if (halves.size() % 2 && tile.first_channel != halves.back().first_channel + lanes / 2) halves.push_back({});
    halves.push_back(tile);
  }
  if (halves.size() % 2) halves.push_back({});
  paired_feeds_.reserve(weight_count / lanes / 2);  // tiles point into it
  weight_count = 0;
  for (size_t first = 0; first < halves.size(); first += 2) {
    VectorTile folded{halves[first].first_channel, 0, 0, paired_feeds_.data() + paired_feeds_.size(), 0, 0, 0, nullptr};
    for (const VectorTile& half : {halves[first], halves[first + 1]}) {
      for (int32_t feed = 0; feed < half.feeds; feed += 2) paired_feeds_.push_back(half.feed_channels[feed]);
      folded.channel_count += half.channel_count, folded.feeds += half.feeds / 2;
    }
    add(folded);
  }
}

// A group that has enough weights goes on, up to twice that, while tiles need no further sources.
TileGrouping PatchTiling::group(int64_t least_weights) const {
  TileGrouping grouping;
  for (size_t next = 0; next < tiles.size();) {
    const size_t first = next;
    std::set<int32_t> windows;
    int64_t weights = 0;
    for (; next < tiles.size(); weights += weights_of(tiles[next++])) {
      const Table<int32_t> channels{tiles[next].feed_channels, tiles[next].feeds};
      const auto is_held = [&](int32_t channel) { return windows.count(channel / lanes); };
      if (next > first && weights >= least_weights &&
          (weights >= 2 * least_weights || !std::all_of(channels.begin(), channels.end(), is_held)))
        break;
      int32_t last = -1;
      for (int32_t channel : channels) {
        if (channel / lanes != last) windows.insert(last = channel / lanes);
      }
    }
    grouping.groups.push_back({int32_t(first), int32_t(next - first), {windows.begin(), windows.end()}});
    grouping.window_count += windows.size();
    grouping.most_windows = std::max<int64_t>(grouping.most_windows, windows.size());
    grouping.most_weights = std::max(grouping.most_weights, weights);
  }
  return grouping;
}

std::string PatchTiling::describe() const {
  Census kinds = census(is_folded() ? "folded tiles" : "tiles");
  for (size_t first = 0; first < halves.size(); first += 2) {
    const VectorTile &a = halves[first], &b = halves[first + 1];
    kinds.count("of a lone half before a gap", !b.channel_count && first + 2 < halves.size());
    kinds.count("with an unconnected half", b.channel_count && !a.feeds != !b.feeds);
    kinds.count("with merged feeds", a.merged_feeds || b.merged_feeds);
  }
  return kinds.text();
}

}  // namespace blocksparse::cpu
