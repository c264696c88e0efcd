// Stands in for the kernels in a build without nvcc.
#include "gpu/cuda/persistent/launch.h"

namespace blocksparse::cuda::persistent {

void pack_weights(const Queue&, int32_t, const Fragments&, const void*, void*) { absent(); }
void convolve(const Queue&, int32_t, int, const Grid&, const Convolution&, const bs_epilogue&) { absent(); }
void correlate(const Queue&, int32_t, const Grid&, const Correlation&) { absent(); }
void add_partial_sums(const Queue&, int32_t, const Fragments&, const Partials*, int32_t, const float*, void*) {
  absent();
}

}  // namespace blocksparse::cuda::persistent
