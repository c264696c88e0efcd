// Between the filter and the fragments of mma: packs the weights, and adds up the filter gradient's partial sums.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/persistent/launch.h"
#include "gpu/cuda/persistent/ring.cuh"

namespace blocksparse::cuda::persistent {
namespace {

constexpr int kPackWarps = 8, kMostStripes = 16;

// The index in the filter, or -1.
BS_DEVICE int32_t weight_of(const Fragments& table, const Fragment& fragment, int level, int half, int source,
                            int result) {
  const bool is_real = level < fragment.depths[half];
  const int64_t block = is_real ? fragment.blocks[half] + level : 0;
  const int32_t pair = load_global(table.pairs + (block * 8 + source) * 8 + result, is_real);
  return !is_real || pair < 0 ? -1 : pair * table.taps + fragment.taps[half];
}

BS_DEVICE int depth_of(const Fragment& fragment) { return max(int{fragment.depths[0]}, int{fragment.depths[1]}); }

// A warp packs a fragment.
template <typename Element>
__global__ void __launch_bounds__(kPackWarps* kWarpSize)
    pack_kernel(const Fragments table, const Element* filter, Packet<uint32_t, 2>* packed) {
  require_sm_80();
  const int64_t number = int64_t{blockIdx.x} * kPackWarps + threadIdx.x / kWarpSize;
  if (number >= table.count) return;
  const Fragment fragment = load_global(table.fragments + number);
  const int lane = lane_number();
  float sums[4] = {};
  BS_ROLLED for (int level = 0; level < depth_of(fragment); ++level) {
    BS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32_t index = weight_of(table, fragment, level, i / 2, lane % 4 * 2 + i % 2, lane / 4);
      sums[i] += widen(load_global(filter + max(index, 0), index >= 0));
    }
  }
  store_global(packed + number * kWarpSize + lane,
               {{narrow_pair<Element>(sums[0], sums[1]), narrow_pair<Element>(sums[2], sums[3])}});
}

// A block adds up a fragment, in a fixed order. Each warp takes a stripe of the partial sums, since a narrow layer has
// few weights and many partial sums.
template <typename Element>
__global__ void __launch_bounds__(kMostStripes* kWarpSize)
    add_partial_sums_kernel(const Fragments table, const Partials* partials, const Packet<float, 4>* partial_sums,
                            Element* filter_gradient) {
  require_sm_80();
  const int lane = lane_number(), stripe = threadIdx.x / kWarpSize, stripes = blockDim.x / kWarpSize;
  const Fragment fragment = load_global(table.fragments + blockIdx.x);
  const Partials own = load_global(partials + blockIdx.x);
  constexpr int kInFlight = 8;
  Packet<float, 4> sums{};
  for (int32_t first = stripe; first < own.count; first += kInFlight * stripes) {
    Packet<float, 4> terms[kInFlight];
    BS_UNROLL for (int t = 0; t < kInFlight; ++t) {
      const int64_t partial = first + t * stripes;
      terms[t] = load_global(partial_sums + (own.first + partial * own.step) * kWarpSize + lane, partial < own.count);
    }
    BS_UNROLL for (int t = 0; t < 4 * kInFlight; ++t) sums.at[t % 4] += terms[t / 4].at[t % 4];
  }
  auto* stripe_sums = reinterpret_cast<Packet<float, 4>*>(dynamic_shared());
  stripe_sums[threadIdx.x] = sums;
  __syncthreads();
  if (stripe > 0) return;
  for (int other = 1; other < stripes; ++other) {
    BS_UNROLL for (int i = 0; i < 4; ++i) sums.at[i] += stripe_sums[other * kWarpSize + lane].at[i];
  }
  BS_ROLLED for (int level = 0; level < depth_of(fragment); ++level) {
    BS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32_t index = weight_of(table, fragment, level, i / 2, lane / 4, lane % 4 * 2 + i % 2);
      store_global(filter_gradient + max(index, 0), narrow<Element>(sums.at[i]), index >= 0);
    }
  }
}

}  // namespace

void pack_weights(const Queue& queue, int32_t dtype, const Fragments& table, const void* filter, void* packed) {
  const auto launch_for = [&](auto element) {
    using Element = decltype(element);
    launch(queue, pack_kernel<Element>, ceil_div(table.count, kPackWarps), 1, kPackWarps * kWarpSize, 0, table,
           static_cast<const Element*>(filter), static_cast<Packet<uint32_t, 2>*>(packed));
  };
  dtype == BS_FLOAT16 ? launch_for(Float16{}) : launch_for(BFloat16{});
}

void add_partial_sums(const Queue& queue, int32_t dtype, const Fragments& table, const Partials* partials,
                      int32_t most_partials, const float* partial_sums, void* filter_gradient) {
  const int threads = std::min<int64_t>(ceil_div(most_partials, 8), kMostStripes) * kWarpSize;
  const auto launch_for = [&](auto* result) {
    launch(queue, add_partial_sums_kernel<std::remove_pointer_t<decltype(result)>>, table.count, 1, threads,
           threads * 16, table, partials, reinterpret_cast<const Packet<float, 4>*>(partial_sums), result);
  };
  dtype == BS_FLOAT16 ? launch_for(static_cast<Float16*>(filter_gradient))
                      : launch_for(static_cast<BFloat16*>(filter_gradient));
}

}  // namespace blocksparse::cuda::persistent
