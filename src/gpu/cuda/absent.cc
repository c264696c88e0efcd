// Stands in for runtime.cu and the kernels in a build without nvcc.
#include "core/error.h"
#include "gpu/cuda/runtime.h"

namespace blocksparse::cuda {
namespace {

[[noreturn]] void absent() {
  fail(BS_UNAVAILABLE, "this build of blocksparse has no CUDA code; put nvcc 12 or 13 on PATH and build it again");
}

}  // namespace

const char* architectures() { return ""; }
int32_t device_count() { absent(); }
int32_t current_device() { absent(); }
void set_device(int32_t) { absent(); }
DeviceFacts device_facts() { absent(); }
int32_t device_of(const void*) { absent(); }
void* allocate(size_t) { absent(); }
void release(void*) { absent(); }
void* allocate_on(void*, size_t) { absent(); }
void release_on(void*, void*) { absent(); }
void copy_on(void*, void*, const void*, size_t) { absent(); }
void zero_on(void*, void*, size_t) { absent(); }
void synchronize(void*) { absent(); }
float milliseconds_of(void*, const std::function<void()>&) { absent(); }

void fma_convolve(const Queue&, int32_t, int32_t, const Convolution&, const ChannelGrid&, const void*) { absent(); }
void fma_correlate(const Queue&, int32_t, int32_t, const Correlation&, const ChannelGrid&, Table<UpdatItem>, int32_t) {
  absent();
}
void pack_weights(const Queue&, int32_t, int, const Image&, const Cells&, const void*, void*) { absent(); }
void mma_convolve(const Queue&, int32_t, int, const Convolution&, const Cells&, const Staging&, const void*) {
  absent();
}
void mma_correlate(const Queue&, int32_t, int, const Correlation&, const Cells&, const Staging&, Table<Job>,
                   const WarpJob*) {
  absent();
}
void sum_shares(const Queue&, int32_t, const Correlation&, const int32_t*, int32_t, void*) { absent(); }

void gather_channels(const Queue&, int32_t, const Planes&, const void*, int32_t, Table<int32_t>, void*) { absent(); }
void combine(const Queue&, int32_t, const Combination&) { absent(); }
void move_weights(const Queue&, int32_t, Table<WeightMove>, int64_t, int32_t, bool, void*, void*) { absent(); }

}  // namespace blocksparse::cuda
