#include "cpu/pointwise/tiling.h"

#include "core/arithmetic.h"

namespace blocksparse::cpu {

int32_t PointwiseTiling::chunk_length(const Request& request) {
  const int32_t channels = request.grid.source_channels;
  return round_up(ceil_div(channels, ceil_div(channels, kChunkChannels)), request.common.lanes);
}

PointwiseTiling::PointwiseTiling(const Request& request)
    : rows(request.rows),
      chunk_channels(chunk_length(request)),
      chunks(ceil_div(request.grid.source_channels, chunk_channels)),
      segments(chunks * rows->tiles.size()),
      first_steps{0} {
  const auto for_each_feed = [&](auto visit) {
    for (size_t tile = 0; tile < rows->tiles.size(); ++tile) {
      for (const int32_t channel : rows->feeds_of(rows->tiles[tile]))
        visit(place(channel / chunk_channels, tile), channel);
    }
  };
  for_each_feed([&](int64_t segment, int32_t) { ++segments[segment].steps; });
  for (size_t index = 0; index < segments.size(); ++index) {
    const RowTile& tile = rows->tiles[index % rows->tiles.size()];
    segments[index].rows = tile.rows;
    std::copy_n(tile.results, tile.rows, segments[index].results);
    first_steps.push_back(first_steps.back() + segments[index].steps);
  }
  offsets.resize(first_steps.back());
  std::vector<int64_t> next = first_steps;
  const int32_t plane_bytes = kStripVectors * request.common.lanes * sizeof(float);
  for_each_feed(
      [&](int64_t segment, int32_t channel) { offsets[next[segment]++] = channel % chunk_channels * plane_bytes; });
}

}  // namespace blocksparse::cpu
