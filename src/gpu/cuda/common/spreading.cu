#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/common/spreading.h"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = 256;

// The thread's weight in the dense filter.
struct DenseWeight {
  BS_DEVICE explicit DenseWeight(const Spreading& job) {
    const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
    is_real = thread < uint32_t(job.count);
    index = is_real ? thread : 0;
    int32_t output = index, input = 0;
    if (job.inputs_last) input = peel(output, job.by_inputs);
    tap = peel(output, job.by_taps);
    if (!job.inputs_last) input = peel(output, job.by_inputs);
    pair = load_global(job.first_pairs + output * job.by_inputs.divisor + input);
  }

  BS_DEVICE int32_t place(const Spreading& job) const { return max(pair, 0) * job.by_taps.divisor + tap; }
  BS_DEVICE bool advance(const Spreading& job) {
    return job.next_pairs && pair >= 0 && (pair = job.next_pairs[pair]) >= 0;
  }

  bool is_real;
  int32_t index, tap, pair;
};

template <typename Element>
__global__ void __launch_bounds__(kThreads) spread_kernel(const Spreading job, const Element* flat, Element* dense) {
  DenseWeight weight(job);
  RealOf<Element> sum = widen(load_global(flat + weight.place(job), weight.pair >= 0));
  while (weight.advance(job)) sum += widen(flat[weight.place(job)]);
  store_global(dense + weight.index, narrow<Element>(sum), weight.is_real);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) collect_kernel(const Spreading job, const Element* dense, Element* flat) {
  DenseWeight weight(job);
  if (!weight.is_real || weight.pair < 0) return;
  const Element gradient = dense[weight.index];
  do flat[weight.place(job)] = gradient;
  while (weight.advance(job));
}

}  // namespace

void spread_weights(const Queue& queue, int32_t dtype, const Spreading& job, const void* flat, void* dense) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, spread_kernel<Element>, ceil_div(job.count, kThreads), 1, kThreads, 0, job,
           static_cast<const Element*>(flat), static_cast<Element*>(dense));
  });
}

void collect_weights(const Queue& queue, int32_t dtype, const Spreading& job, const void* dense, void* flat) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, collect_kernel<Element>, ceil_div(job.count, kThreads), 1, kThreads, 0, job,
           static_cast<const Element*>(dense), static_cast<Element*>(flat));
  });
}

}  // namespace blocksparse::cuda
