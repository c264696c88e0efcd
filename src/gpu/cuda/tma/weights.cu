// Between the filter and the fragments of mma: packs the weights, and adds up the filter gradient's partial sums.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/tma/launch.h"
#include "gpu/cuda/tma/ring.cuh"

namespace blocksparse::cuda::tma {
namespace {

constexpr int kPackWarps = 8, kMostStripes = 16;

// The index in the filter, or -1.
BS_DEVICE int32_t weight_of(const Fragments& table, const Fragment& fragment, int half, int source, int result) {
  if (fragment.blocks[half] < 0) return -1;
  const int32_t pair = table.pairs[(int64_t{fragment.blocks[half]} * 8 + source) * 8 + result];
  return pair < 0 ? -1 : pair * table.taps + fragment.taps[half];
}

// A warp packs a fragment.
__global__ void __launch_bounds__(kPackWarps* kLanes)
    pack_kernel(const Fragments table, const uint16_t* filter, Packet<uint16_t, 4>* packed) {
  require_sm_90();
  let_next_kernel_start();
  const int64_t number = int64_t{blockIdx.x} * kPackWarps + threadIdx.x / kLanes;
  if (number >= table.count) return;
  const Fragment fragment = table.fragments[number];
  const int lane = lane_number();
  Packet<uint16_t, 4> weights;
  BS_UNROLL for (int i = 0; i < 4; ++i) {
    const int32_t index = weight_of(table, fragment, i / 2, lane % 4 * 2 + i % 2, lane / 4);
    weights.at[i] = index < 0 ? 0 : filter[index];
  }
  packed[number * kLanes + lane] = weights;
}

// A block adds up a fragment, in a fixed order. Each warp takes a stripe of the partial sums, since a narrow layer has
// few weights and many partial sums.
template <typename Element>
__global__ void __launch_bounds__(kMostStripes* kLanes)
    add_partial_sums_kernel(const Fragments table, const Packet<float, 4>* partial_sums, int32_t partial_count,
                            Element* filter_gradient) {
  require_sm_90();
  const int lane = lane_number(), stripe = threadIdx.x / kLanes, stripes = blockDim.x / kLanes;
  const Fragment fragment = table.fragments[blockIdx.x];
  int32_t indices[4];
  BS_UNROLL for (int i = 0; i < 4; ++i) {
    indices[i] = stripe == 0 ? weight_of(table, fragment, i / 2, lane / 4, lane % 4 * 2 + i % 2) : -1;
  }
  wait_for_previous_kernel();

  constexpr int kInFlight = 8;
  Packet<float, 4> sums{};
  for (int32_t first = stripe; first < partial_count; first += kInFlight * stripes) {
    Packet<float, 4> terms[kInFlight] = {};
    BS_UNROLL for (int t = 0; t < kInFlight; ++t) {
      const int64_t partial = first + t * stripes;
      if (partial < partial_count) terms[t] = partial_sums[(partial * table.count + blockIdx.x) * kLanes + lane];
    }
    BS_UNROLL for (int t = 0; t < 4 * kInFlight; ++t) sums.at[t % 4] += terms[t / 4].at[t % 4];
  }
  auto* stripe_sums = reinterpret_cast<Packet<float, 4>*>(dynamic_shared());
  stripe_sums[threadIdx.x] = sums;
  __syncthreads();
  if (stripe > 0) return;
  for (int other = 1; other < stripes; ++other) {
    BS_UNROLL for (int i = 0; i < 4; ++i) sums.at[i] += stripe_sums[other * kLanes + lane].at[i];
  }
  BS_UNROLL for (int i = 0; i < 4; ++i) {
    if (indices[i] >= 0) filter_gradient[indices[i]] = narrow<Element>(sums.at[i]);
  }
}

}  // namespace

void pack_weights(const Queue& queue, const Fragments& table, const void* filter, void* packed) {
  launch(queue, pack_kernel, ceil_div(table.count, kPackWarps), 1, kPackWarps * kLanes, 0, table,
         static_cast<const uint16_t*>(filter), static_cast<Packet<uint16_t, 4>*>(packed));
}

void add_partial_sums(const Queue& queue, int32_t dtype, const Fragments& table, const float* partial_sums,
                      int32_t partial_count, void* filter_gradient) {
  const int threads = std::min<int64_t>(ceil_div(partial_count, 8), kMostStripes) * kLanes;
  const auto launch_for = [&](auto* result) {
    launch(queue, add_partial_sums_kernel<std::remove_pointer_t<decltype(result)>>, table.count, 1, threads,
           threads * 16, table, reinterpret_cast<const Packet<float, 4>*>(partial_sums), partial_count, result);
  };
  dtype == BS_FLOAT16 ? launch_for(static_cast<Float16*>(filter_gradient))
                      : launch_for(static_cast<BFloat16*>(filter_gradient));
}

}  // namespace blocksparse::cuda::tma
