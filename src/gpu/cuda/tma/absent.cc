// Stands in for the kernels in a build without nvcc.
#include "gpu/cuda/tma/launch.h"

namespace blocksparse::cuda::tma {

TensorMap make_tensor_map(const void*, const Boxes&) { absent(); }
void pack_weights(const Queue&, const Fragments&, const void*, void*) { absent(); }
void convolve(const Queue&, int32_t, int, const Grid&, const Convolution&, const TensorMap&, const bs_epilogue&) {
  absent();
}
void correlate(const Queue&, int32_t, const Grid&, const Correlation&, const TensorMap&, const TensorMap&) { absent(); }
void add_partial_sums(const Queue&, int32_t, const Fragments&, const float*, int32_t, void*) { absent(); }

}  // namespace blocksparse::cuda::tma
