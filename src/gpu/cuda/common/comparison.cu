#include "gpu/cuda/common/comparison.h"
#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/common/launching.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = 256;

int64_t blocks_for(const Queue& queue, int64_t count) {
  return std::clamp<int64_t>(count / (16 * kThreads), 1, std::min(queue.most_blocks[0], 4096));
}

BS_DEVICE int64_t first_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
BS_DEVICE int64_t index_step() { return int64_t{gridDim.x} * kThreads; }

// SplitMix64's output function.
BS_DEVICE uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) fill_randomly_kernel(Element* tensor, int64_t count, uint32_t seed) {
  using Real = RealOf<Element>;
  for (int64_t index = first_index(); index < count; index += index_step()) {
    const int64_t bits = scramble((index + (uint64_t{seed} << 48)) * 0x9e3779b97f4a7c15);
    tensor[index] = narrow<Element>(Real(bits) * Real(0x1p-64));
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 4) compare_kernel(const Comparison job) {
  unsigned long long first_wrong = 0, wrong_count = 0;
  for (int64_t index = first_index(); index < job.count; index += index_step()) {
    const auto got = widen(static_cast<const Element*>(job.got)[index]);
    const auto want = widen(static_cast<const Element*>(job.want)[index]);
    if (got == want) continue;
    const auto allowed = job.relative * max(want, -want) + job.allowed[index / job.channel_stride % job.channels];
    if (got - want <= allowed && want - got <= allowed) continue;
    if (wrong_count++ == 0) first_wrong = index;
  }
  if (wrong_count == 0) return;
  atomicMin(&job.findings->first_wrong, first_wrong);
  atomicAdd(&job.findings->wrong_count, wrong_count);
}

}  // namespace

void fill_randomly(const Queue& queue, int32_t dtype, void* tensor, int64_t count, uint32_t seed) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, fill_randomly_kernel<Element>, blocks_for(queue, count), 1, kThreads, 0,
           static_cast<Element*>(tensor), count, seed);
  });
}

void compare(const Queue& queue, int32_t dtype, const Comparison& job) {
  with_element<true>(dtype, [&](auto element) {
    launch(queue, compare_kernel<decltype(element)>, blocks_for(queue, job.count), 1, kThreads, 0, job);
  });
}

}  // namespace blocksparse::cuda
