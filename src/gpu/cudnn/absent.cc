// Stands in for copies.cu in a build without nvcc.
#include "gpu/cuda/common/runtime.h"
#include "gpu/cudnn/copies.h"

namespace blocksparse::cuda {

void gather_channels(const Queue&, int32_t, const ImageShape&, const void*, int32_t, Table<int32_t>, void*) {
  absent();
}
void combine(const Queue&, int32_t, const Combination&) { absent(); }
void move_weights(const Queue&, int32_t, Table<WeightMove>, int64_t, int32_t, bool, void*, void*) { absent(); }

}  // namespace blocksparse::cuda
