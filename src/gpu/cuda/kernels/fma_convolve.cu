// The forward pass and the input gradient for any map, layout and dtype. A block computes one item on one tile. Each
// thread has four positions by a quarter of the item's lanes.
#include "gpu/cuda/kernels/launching.cuh"
#include "gpu/cuda/kernels/steps.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kThreadPositions = kTilePositions / kWarpSize;

template <typename Element, int kLanes>
using Shared = FmaShared<RealOf<Element>, kTilePositions, kFmaSteps, kLanes>;

// Feeds change fastest, since neighbouring feeds are usually neighbouring channels.
BS_DEVICE Step step_at(const Convolution& job, const ChannelGrid& grid, const Item& item, const PhaseTaps& taps,
                       uint32_t number) {
  int32_t runs[3];
  taps.split(number / item.feed_count, runs);
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) runs[axis] += taps.first_run[axis];
  return make_step(grid, &grid.links[item.first_link], item.link_count, number % item.feed_count, job.image, job.source,
                   runs);
}

template <typename Element, int kRows, int kLanes>
BS_DEVICE void convolve_item(const Convolution& job, const ChannelGrid& grid, const Element* filter, const Item& item,
                             const PhaseTaps& taps, Shared<Element, kLanes>& shared) {
  using Real = RealOf<Element>;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, first_row = warp * kRows;
  Real sums[kThreadPositions][kRows] = {};

  const uint32_t step_total = item.feed_count * taps.count;
  for (uint32_t done = 0; done < step_total; done += kFmaSteps) {
    const int step_count = min(step_total - done, uint32_t{kFmaSteps});
    if (warp == 0) shared.steps[lane] = lane < step_count ? step_at(job, grid, item, taps, done + lane) : idle_step();
    __syncthreads();

    gather_sources<Element, kTilePositions>(job.source, shared.steps, step_count, shared.lanes, shared.sources);
    const Step& step = shared.steps[lane];
    BS_UNROLL for (int row = first_row; row < first_row + kRows; ++row) {
      const bool is_real = step.weight >= 0 && row < item.result_count;
      shared.operands[lane][row] =
          is_real ? widen(filter[step.weight + grid.places[step.first_place + row] * step.place_stride]) : 0;
    }
    __syncthreads();

    // The next round's first barrier keeps its writes after these reads.
    for (int s = 0; s < step_count; ++s) {
      const Packet<Real, kRows> weights = packet_at<Real, kRows>(&shared.operands[s][first_row]);
      BS_UNROLL for (int p = 0; p < kThreadPositions; ++p) {
        const Real value = shared.sources[s][lane + p * kWarpSize];
        BS_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r] += value * weights.at[r];
      }
    }
  }

  BS_UNROLL for (int r = 0; r < kRows; ++r) {
    if (first_row + r >= item.result_count) break;
    const int32_t channel = grid.results[item.first_result + first_row + r];
    const Real bias = job.bias ? widen(static_cast<const Element*>(job.bias)[channel]) : 0;
    Element* plane = static_cast<Element*>(job.result.data) + channel * job.result.channel_stride;
    BS_UNROLL for (int p = 0; p < kThreadPositions; ++p) {
      const int64_t offset = shared.lanes[lane + p * kWarpSize].result_offset;
      if (offset >= 0) plane[offset] = narrow<Element>(activate(sums[p][r] + bias, job.relu));
    }
  }
}

template <typename Element, int kLanes>
__global__ void __launch_bounds__(kFmaThreads, kFmaResident<Element>)
    fma_convolve_kernel(const Convolution job, const ChannelGrid grid, const Element* filter) {
  auto& shared = *reinterpret_cast<Shared<Element, kLanes>*>(dynamic_shared());
  int32_t row;
  const Tile tile = block_tile(job, row);
  const PhaseTaps taps(job.image, tile.phase);
  const Item item = grid.items[row];
  shared.lanes[threadIdx.x] = make_lane(job.image, tile, job.source, job.result, threadIdx.x);
  __syncthreads();
  with_rows<kLanes / 4>(item.lanes, [&](auto rows) {
    convolve_item<Element, decltype(rows)::value, kLanes>(job, grid, filter, item, taps, shared);
  });
}

template <typename Element, int kLanes>
void launch_items(const Queue& queue, const Convolution& job, const ChannelGrid& grid, const void* filter) {
  static_assert(sizeof(Shared<Element, kLanes>) <= 64 * 1024, "sm_75 has no more");
  for_each_grid(queue, job, [&](const Convolution& part, int64_t x, int64_t y) {
    launch(queue, fma_convolve_kernel<Element, kLanes>, x, y, kFmaThreads, sizeof(Shared<Element, kLanes>), part, grid,
           static_cast<const Element*>(filter));
  });
}

}  // namespace

void fma_convolve(const Queue& queue, int32_t dtype, int32_t lanes, const Convolution& job, const ChannelGrid& grid,
                  const void* filter) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    (lanes <= 16 ? launch_items<Element, 16> : launch_items<Element, kTileChannels>)(queue, job, grid, filter);
  });
}

int32_t compiled_architecture() {
  cudaFuncAttributes attributes;
  BS_CHECKED(cudaFuncGetAttributes(&attributes, fma_convolve_kernel<float, 16>));
  return attributes.ptxVersion;
}

}  // namespace blocksparse::cuda
