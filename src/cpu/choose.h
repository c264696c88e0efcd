// Chooses how to cut a call into tasks: a pure function of the layer's properties, the cache size and the threads.
#pragma once

#include "cpu/band.h"
#include "cpu/isa.h"
#include "cpu/strips.h"

namespace blocksparse::cpu {

struct Choice {
  const Grouping* grouping;
  const Winograd* winograd;  // along the height, or null
  Bands bands;
  // A task is a group and a share of the bands. The filter gradient has one partial sum for each share, so its bands
  // and shares do not depend on the number of threads.
  int64_t shares;
  int32_t workers;
  // Whether each task packs, or sums, one panel's weights at a time in scratch of its own, which stays in its cache.
  bool has_own_weights;
  double cycles;  // of all tasks together, for some number of threads that is always the same
};

Choice choose(const ChannelTiling& tiling, const ImageGrid& image, const Kernels& kernels, const Problem& call,
              int32_t threads, Algorithm setting);

// On the same scale as Choice::cycles. Infinite where the in-place kernels cannot run.
double in_place_cycles(const StripTiling& strips, const ImageGrid& image, const Problem& call);

// A task of the in-place kernels is a group of strips and a share of the chunks.
struct StripCut {
  int64_t groups, shares;
  int32_t workers;
};
StripCut cut_strips(const StripTiling& strips, int64_t weights, int64_t chunks, const Problem& call, double cycles,
                    int32_t threads);

// The lengths that cut `size` into 1, 2, 3, 4, 6, 8, 12... nearly equal parts.
std::vector<int64_t> part_lengths(int64_t size, int64_t shortest, int64_t longest);

// The filter gradient sums along this many slots at a time, so that a tile's results stay in the first-level cache.
int64_t correlate_vectors(const Kernels& kernels);

}  // namespace blocksparse::cpu
