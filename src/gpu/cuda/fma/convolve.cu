// The forward pass and the input gradient for any map, layout and dtype. A block computes one item on one tile. Each
// thread has four positions by a quarter of the item's lanes.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/fma/steps.cuh"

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

// Loads the steps' weights, and adds the products of a thread's first kRows rows.
template <int kRows, typename Element, int kLanes>
BS_DEVICE void multiply(const ChannelGrid& grid, const Element* filter, const Item& item, int step_count,
                        Shared<Element, kLanes>& shared, RealOf<Element> (&sums)[kThreadPositions][kLanes / 4]) {
  using Real = RealOf<Element>;
  const int lane = threadIdx.x % kWarpSize, first_row = threadIdx.x / kWarpSize * kRows;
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

// `rows` is a power of two, of which `count` may exist. Neighbouring threads write neighbouring memory in either
// layout. The loop stays rolled, so it holds one epilogue.
template <typename Element>
BS_DEVICE void store_results(const Convolution& job, const int32_t* channels, int rows, int32_t count,
                             const Lane* lanes, const RealOf<Element> (*sums)[kTilePositions + 1]) {
  const int row_bits = __ffs(rows) - 1;
  BS_ROLLED for (int index = threadIdx.x; index < rows * kTilePositions; index += kFmaThreads) {
    const int row = job.result.channels_last ? index & (rows - 1) : index / kTilePositions;
    const int p = job.result.channels_last ? index >> row_bits : index % kTilePositions;
    if (row >= count || lanes[p].result_offset < 0) continue;
    const int64_t offset = lanes[p].result_offset + channels[row] * job.result.channel_stride;
    static_cast<Element*>(job.result.data)[offset] = finish<Element>(job.epilogue, sums[row][p], channels[row], offset);
  }
}

template <typename Element, int kLanes>
__global__ void __launch_bounds__(kFmaThreads, kFmaResident<Element>)
    fma_convolve_kernel(const Convolution job, const ChannelGrid grid, const Element* filter) {
  auto& shared = *reinterpret_cast<Shared<Element, kLanes>*>(dynamic_shared());
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int32_t item_number;
  const Tile tile = block_tile(job, item_number);
  const PhaseTaps taps(job.image, tile.phase);
  const Item item = grid.items[item_number];
  shared.lanes[threadIdx.x] = make_lane(job.image, tile, job.source, job.result, threadIdx.x);

  RealOf<Element> sums[kThreadPositions][kLanes / 4] = {};
  const uint32_t step_total = item.feed_count * taps.count;
  for (uint32_t done = 0; done < step_total; done += kFmaSteps) {
    const int step_count = min(step_total - done, uint32_t{kFmaSteps});
    if (warp == 0) shared.steps[lane] = lane < step_count ? step_at(job, grid, item, taps, done + lane) : idle_step();
    __syncthreads();
    gather_sources<Element, kTilePositions>(job.source, shared.steps, step_count, shared.lanes, shared.sources);
    with_rows<kLanes / 4>(item.lanes, [&](auto rows) {
      multiply<decltype(rows)::value, Element, kLanes>(grid, filter, item, step_count, shared, sums);
    });
  }

  // The sums take the sources' place in shared memory, as many rows at a time as fit there.
  const int rows = rows_of_warp(item.lanes), rows_at_once = min(4 * rows, kFmaSteps);
  for (int first = 0; first < item.result_count; first += rows_at_once) {
    __syncthreads();
    if (const int own = warp * rows - first; own >= 0 && own < rows_at_once) {
      BS_UNROLL for (int r = 0; r < kLanes / 4; ++r) {
        if (r >= rows) break;
        BS_UNROLL for (int p = 0; p < kThreadPositions; ++p) shared.sources[own + r][lane + p * kWarpSize] = sums[p][r];
      }
    }
    __syncthreads();
    store_results<Element>(job, &grid.results[item.first_result + first], rows_at_once, item.result_count - first,
                           shared.lanes, shared.sources);
  }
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

}  // namespace blocksparse::cuda
