// Stands in for the kernels in a build without nvcc.
#include "gpu/cuda/depthwise/kernels.h"

namespace blocksparse::cuda::depthwise {

void convolve(const Queue&, int32_t, int32_t, const Convolution&, const bs_epilogue&) { absent(); }
void correlate(const Queue&, int32_t, int32_t, int32_t, const Correlation&, void*) { absent(); }

}  // namespace blocksparse::cuda::depthwise
