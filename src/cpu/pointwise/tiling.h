// The register tiles' feeds, sorted into chunks of source channels.
#pragma once

#include "cpu/common/request.h"
#include "cpu/pointwise/kernels.h"

namespace blocksparse::cpu {

// So many planes take three quarters of a first-level cache of 32 KB.
constexpr int32_t kChunkChannels = 256;

struct PointwiseTiling {
  explicit PointwiseTiling(const Request& request);

  // Of nearly equal chunks, in whole vectors.
  static int32_t chunk_length(const Request& request);
  int64_t place(int64_t chunk, int64_t tile) const { return chunk * rows->tiles.size() + tile; }

  const std::shared_ptr<const RowTiling> rows;
  const int32_t chunk_channels, chunks;
  std::vector<Segment> segments;     // [chunk][tile]
  std::vector<int64_t> first_steps;  // of each segment, and then the end
  std::vector<uint16_t> offsets;     // of each step, in bytes
};

}  // namespace blocksparse::cpu
