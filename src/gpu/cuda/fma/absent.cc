// Stands in for the kernels in a build without nvcc.
#include "gpu/cuda/common/runtime.h"
#include "gpu/cuda/fma/kernels.h"

namespace blocksparse::cuda {

void fma_convolve(const Queue&, int32_t, int32_t, const Convolution&, const ChannelGrid&, const void*) { absent(); }
void fma_correlate(const Queue&, int32_t, int32_t, const Correlation&, const ChannelGrid&, Table<UpdatItem>, int32_t) {
  absent();
}

}  // namespace blocksparse::cuda
