// Several threads may each add a stripe of the splits, since a narrow layer has few weights and many splits.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/common/split_k.h"
#include "gpu/cuda/common/tiles.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = 256, kMostStripes = 8;

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    sum_splits_kernel(const Correlation job, int32_t splits, int32_t stripes, const int32_t* pairs,
                      const Magic by_block_entries, Element* filter_gradient) {
  using Real = RealOf<Element>;
  Real* stripe_sums = reinterpret_cast<Real*>(dynamic_shared());
  const int width = kThreads / stripes, stripe = threadIdx.x / width;
  const int64_t index = int64_t{blockIdx.x} * width + threadIdx.x % width;

  Real sum = 0;
  if (index < job.partial_count) {
    const Real* terms = static_cast<const Real*>(job.partial_sums) + index;
    for (int32_t split = stripe; split < splits; split += stripes) sum += terms[split * job.partial_count];
  }
  stripe_sums[threadIdx.x] = sum;
  __syncthreads();
  if (stripe > 0 || index >= job.partial_count) return;
  for (int other = 1; other < stripes; ++other) sum += stripe_sums[other * width + threadIdx.x];

  if (!pairs) {
    filter_gradient[index] = narrow<Element>(sum);
    return;
  }
  int32_t block = index, ranks[3];
  const int32_t entry = peel(block, by_block_entries);
  split_tap(job.image, peel(block, job.image.magic_trs[0]), ranks);
  const FilterTap tap(job.image, ranks);
  const int32_t pair = pairs[block * by_block_entries.divisor + entry];
  if (pair >= 0)
    filter_gradient[pair * job.image.magic_trs[0].divisor + tap.index] = narrow<Element>(tap.is_live ? sum : 0);
}

}  // namespace

void sum_splits(const Queue& queue, int32_t dtype, const Correlation& job, const int32_t* pairs, int32_t block_entries,
                void* filter_gradient) {
  const int32_t splits = split_count(job);
  int32_t stripes = 1;
  while (stripes < kMostStripes && stripes * 8 < splits) stripes *= 2;
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, sum_splits_kernel<Element>, ceil_div(job.partial_count, kThreads / stripes), 1, kThreads,
           kThreads * sizeof(RealOf<Element>), job, splits, stripes, pairs, make_magic(block_entries),
           static_cast<Element*>(filter_gradient));
  });
}

}  // namespace blocksparse::cuda
