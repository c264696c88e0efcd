#include "cpu/int8/tables.h"

#include "core/directory.h"

namespace blocksparse::cpu::int8 {
namespace {

template <typename Row>
std::vector<Row> copy_of(const Directory& directory, const char* name, int number) {
  const auto [start, count] = directory.find(name, number, sizeof(Row));
  std::vector<Row> rows(count);
  if (count) std::memcpy(rows.data(), start, count * sizeof(Row));
  return rows;
}

}  // namespace

bool Tables::are_in(std::string_view bytes) { return Directory(bytes.data(), bytes.size()).has(kQuadSizes); }

Tables::Tables(std::string_view bytes) {
  struct Sizes {
    int32_t in_channels, taps;
  };
  const Directory directory(bytes.data(), bytes.size());
  require_intact(directory.has(kChecksum), "the tables lack their checksum");
  directory.verify_checksum();
  const auto sizes = copy_of<Sizes>(directory, "quad_sizes", kQuadSizes);
  require_intact(sizes.size() == 1, "quad_sizes must have one row");
  in_channels = sizes[0].in_channels, taps = sizes[0].taps;
  rows = copy_of<Row>(directory, "quad_rows", kQuadRows);
  feeds = copy_of<Feed>(directory, "quad_feeds", kQuadFeeds);
  require_intact(in_channels > 0 && in_channels <= kQuad << 16 && taps > 0 && taps <= kMostTaps && !rows.empty() &&
                     int64_t(rows.size()) <= kMaxChannels,
                 "an int8 layer cannot have ", in_channels, " inputs, ", rows.size(), " outputs and ", taps, " taps");
  int64_t block = 0;
  for (const Row& row : rows) {
    require_intact(row.first_block == block && row.block_count >= 0 && row.block_count <= int64_t(feeds.size()) - block,
                   "quad_rows does not list the blocks in order");
    for (int32_t quad = 0; block < int64_t{row.first_block} + row.block_count; quad = feeds[block++].quad) {
      require_intact(feeds[block].quad >= quad && feeds[block].quad < in_quads() && feeds[block].tap < taps, "block ",
                     block, " of quad_feeds is out of order, or lies outside the layer");
    }
  }
  require_intact(block == int64_t(feeds.size()), "quad_rows lists ", block, " of ", feeds.size(), " blocks");
}

}  // namespace blocksparse::cpu::int8
