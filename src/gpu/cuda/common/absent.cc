// Stands in for this folder's CUDA sources in a build without nvcc.
#include "core/error.h"
#include "gpu/cuda/common/comparison.h"
#include "gpu/cuda/common/folding.h"
#include "gpu/cuda/common/runtime.h"
#include "gpu/cuda/common/split_k.h"
#include "gpu/cuda/common/spreading.h"

namespace blocksparse::cuda {

void absent() {
  fail(BS_UNAVAILABLE, "this build of blocksparse has no CUDA code; put nvcc 12 or 13 on PATH and build it again");
}

const char* architectures() { return ""; }
int32_t device_count() { absent(); }
int32_t current_device() { absent(); }
void set_device(int32_t) { absent(); }
void* current_context() { absent(); }
void set_context(void*) { absent(); }
int32_t compute_capability() { absent(); }
DeviceFacts device_facts() { absent(); }
std::string device_identity() { absent(); }
int32_t device_of(const void*) { absent(); }
OutsideCapture::OutsideCapture() { absent(); }
OutsideCapture::~OutsideCapture() = default;
void* allocate(size_t) { absent(); }
void release(void*) { absent(); }
void* allocate_on(void*, size_t) { absent(); }
void release_on(void*, void*) { absent(); }
void copy_on(void*, void*, const void*, size_t) { absent(); }
void upload(void*, void*, const void*, size_t) { absent(); }
void fill_on(void*, void*, unsigned char, size_t) { absent(); }
void pause_on(void*, int32_t) { absent(); }
void synchronize(void*) { absent(); }
void order(void*, void*) { absent(); }
bool is_capturing(void*) { absent(); }
void call_when_graph_ends(void*, void (*)(void*), void*) { absent(); }
float milliseconds_of(void*, const std::function<void()>&) { absent(); }

void fill_randomly(const Queue&, int32_t, void*, int64_t, uint32_t) { absent(); }
void compare(const Queue&, int32_t, const Comparison&) { absent(); }
void fold_vectors(const Queue&, const Folding&) { absent(); }
void round_filter(const Queue&, const Rounding&) { absent(); }
void spread_weights(const Queue&, int32_t, const Spreading&, const void*, void*) { absent(); }
void collect_weights(const Queue&, int32_t, const Spreading&, const void*, void*) { absent(); }
void sum_splits(const Queue&, int32_t, const Correlation&, const int32_t*, int32_t, void*) { absent(); }

}  // namespace blocksparse::cuda
