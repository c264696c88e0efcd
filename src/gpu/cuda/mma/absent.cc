// Stands in for the kernels in a build without nvcc.
#include "gpu/cuda/common/runtime.h"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {

void pack_weights(const Queue&, int32_t, int, const Image&, const TiledBsr&, const void*, void*) { absent(); }
void mma_convolve(const Queue&, int32_t, int, const Convolution&, const TiledBsr&, const Staging&, const void*) {
  absent();
}
void mma_correlate(const Queue&, int32_t, int, const Correlation&, const TiledBsr&, const Staging&, Table<Job>,
                   const WarpJob*) {
  absent();
}

}  // namespace blocksparse::cuda
