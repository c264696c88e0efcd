// Chooses how to cut a call into tasks: a pure function of the layer's properties, the cache size and the threads.
#pragma once

#include "cpu/band.h"
#include "cpu/channel_tiling.h"

namespace blocksparse::cpu {

struct Choice {
  const Grouping* grouping;
  Bands bands;
  // A task is a group and a share of the bands. The filter gradient has one partial sum for each share, so its bands
  // and shares do not depend on the number of threads.
  int64_t shares;
  int32_t workers;
};

Choice choose(const ChannelTiling& tiling, const ImageGrid& image, const Kernels& kernels, const bs_call& call,
              int32_t threads);

// The filter gradient sums along this many slots at a time, so that a tile's results stay in the first-level cache.
int64_t correlate_vectors(const Kernels& kernels);

}  // namespace blocksparse::cpu
