// The filter gradient for any map, layout and dtype. A block takes 32 steps of one row of updat_grid through a split
// of the tiles. Each thread has one step by a quarter of the item's lanes.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/fma/steps.cuh"

namespace blocksparse::cuda {
namespace {

template <typename Element, int kLanes>
using Shared = FmaShared<RealOf<Element>, kCorrelatePositions, kCorrelatePositions, kLanes>;

// Gathers the output gradients, and adds the products of a thread's first kRows rows.
template <int kRows, typename Element, int kLanes>
BS_DEVICE void multiply(const Tensor& tensor, const int32_t* channels, int32_t count, Shared<Element, kLanes>& shared,
                        RealOf<Element> (&sums)[kLanes / 4]) {
  using Real = RealOf<Element>;
  for (int index = threadIdx.x; index < 4 * kRows * kCorrelatePositions; index += kFmaThreads) {
    const int row = tensor.channels_last ? index % (4 * kRows) : index / kCorrelatePositions;
    const int p = tensor.channels_last ? index / (4 * kRows) : index % kCorrelatePositions;
    const int64_t offset = shared.lanes[p].result_offset;
    const auto* data = static_cast<const Element*>(tensor.data);
    shared.operands[p][row] =
        offset >= 0 && row < count ? widen(data[offset + channels[row] * tensor.channel_stride]) : 0;
  }
  __syncthreads();

  // The next round's first barrier keeps its writes after these reads.
  const int lane = threadIdx.x % kWarpSize, first_row = threadIdx.x / kWarpSize * kRows;
  for (int p = 0; p < kCorrelatePositions; ++p) {
    const Real value = shared.sources[lane][p];
    const Packet<Real, kRows> gradients = packet_at<Real, kRows>(&shared.operands[p][first_row]);
    BS_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += value * gradients.at[r];
  }
}

template <typename Element, int kLanes>
BS_DEVICE void correlate_item(const Correlation& job, const ChannelGrid& grid, const Item& item,
                              Shared<Element, kLanes>& shared) {
  using Real = RealOf<Element>;
  constexpr int kMostRows = kLanes / 4;
  Real totals[kMostRows] = {};

  SplitTiles split(job);
  for (int64_t left = split.count; left > 0; --left) {
    const Tile tile = split.next(job.image);
    Real sums[kMostRows] = {};  // short sums keep the rounding error from growing with the batch
    for (int first = 0; first < tile_positions(job.image); first += kCorrelatePositions) {
      if (threadIdx.x < kCorrelatePositions) {
        shared.lanes[threadIdx.x] = make_lane(job.image, tile, job.source, job.result, first + threadIdx.x);
      }
      __syncthreads();
      gather_sources<Element, kCorrelatePositions>(job.source, shared.steps, kFmaSteps, shared.lanes, shared.sources);
      with_rows<kMostRows>(item.lanes, [&](auto rows) {
        multiply<decltype(rows)::value, Element, kLanes>(job.result, &grid.results[item.first_result],
                                                         item.result_count, shared, sums);
      });
    }
    BS_UNROLL for (int r = 0; r < kMostRows; ++r) totals[r] += sums[r];
  }

  const Step& step = shared.steps[threadIdx.x % kWarpSize];
  const int rows = rows_of_warp(item.lanes), first_row = threadIdx.x / kWarpSize * rows;
  Real* partial_sums = static_cast<Real*>(job.partial_sums) + blockIdx.y * job.partial_count;
  BS_UNROLL for (int r = 0; r < kMostRows; ++r) {
    if (step.weight < 0 || r >= rows || first_row + r >= item.result_count) break;
    partial_sums[step.weight + grid.places[step.first_place + first_row + r] * step.place_stride] = totals[r];
  }
}

template <typename Element, int kLanes>
__global__ void __launch_bounds__(kFmaThreads, kFmaResident<Element>)
    fma_correlate_kernel(const Correlation job, const ChannelGrid grid, const UpdatItem* spans,
                         const Magic by_blocks_of_span) {
  auto& shared = *reinterpret_cast<Shared<Element, kLanes>*>(dynamic_shared());
  int32_t row = blockIdx.x;
  const int32_t first_step = peel(row, by_blocks_of_span) * kFmaSteps;
  const UpdatItem span = spans[row];
  const int32_t step_total = span.feed_count * job.image.magic_trs[0].divisor;
  if (first_step >= step_total) return;

  if (threadIdx.x < kFmaSteps) {
    const int32_t number = first_step + threadIdx.x;
    Step step = idle_step();
    if (number < step_total) {
      int32_t runs[3];
      split_tap(job.image, number / span.feed_count, runs);
      BS_UNROLL for (int axis = 0; axis < 3; ++axis) runs[axis] += job.image.phases[axis][0];
      step = make_step(grid, &grid.links[span.first_link], span.link_count, span.first_feed + number % span.feed_count,
                       job.image, job.source, runs);
    }
    shared.steps[threadIdx.x] = step;
  }
  const Item item = grid.items[span.item];
  correlate_item<Element, kLanes>(job, grid, item, shared);
}

template <typename Element, int kLanes>
void launch_spans(const Queue& queue, const Correlation& job, const ChannelGrid& grid, Table<UpdatItem> spans,
                  int32_t blocks_of_span) {
  static_assert(sizeof(Shared<Element, kLanes>) <= 64 * 1024, "sm_75 has no more");
  launch(queue, fma_correlate_kernel<Element, kLanes>, spans.size * blocks_of_span, split_count(job), kFmaThreads,
         sizeof(Shared<Element, kLanes>), job, grid, spans.rows, make_magic(blocks_of_span));
}

}  // namespace

void fma_correlate(const Queue& queue, int32_t dtype, int32_t lanes, const Correlation& job, const ChannelGrid& grid,
                   Table<UpdatItem> spans, int32_t blocks_of_span) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    (lanes <= 16 ? launch_spans<Element, 16> : launch_spans<Element, kTileChannels>)(queue, job, grid, spans,
                                                                                     blocks_of_span);
  });
}

}  // namespace blocksparse::cuda
