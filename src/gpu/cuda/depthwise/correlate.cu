// The filter gradient. A thread keeps its sums over all the columns that it walks, a block adds up its threads' sums,
// and a second kernel those of the blocks. All in a fixed order.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/depthwise/column.cuh"

namespace blocksparse::cuda::depthwise {
namespace {

constexpr int kChannels = kCorrelateChannels;
constexpr int kStripes = 8;  // of the splits, in the second kernel
using Sums = Packet<float, kChannels>;

struct Unshifted {
  int32_t shifts[kAxes];
  int64_t offset;
};

template <typename Element, int kSide>
BS_DEVICE void add_column(const Correlation& job, const TapStack* stacks, int32_t column, int32_t channel, bool is_real,
                          Sums (&sums)[kSide][kSide]) {
  const Columns& columns = job.columns;
  const Rows results(columns, columns.results, Top(columns, columns.results, column, channel), Unshifted{}, is_real);
  Packet<Element, kChannels> packets[kRows];
  results.load(job.gradient, packets);
  Sums gradients[kRows];
  BS_UNROLL for (int i = 0; i < kRows * kChannels; ++i) {
    gradients[i / kChannels].at[i % kChannels] = widen(packets[i / kChannels].at[i % kChannels]);
  }
  const Top top(columns, columns.sources, column, channel);
  BS_UNROLL for (int s = 0; s < kSide; ++s) {
    const TapStack stack = load_global(stacks + s);
    Packet<Element, kChannels> sources[kRows + kSide - 1];
    Rows(columns, columns.sources, top, stack, is_real && stack.height > 0).load(job.source, sources);
    BS_UNROLL for (int row = 0; row < kRows + kSide - 1; ++row) {
      BS_UNROLL for (int i = 0; i < kChannels; ++i) {
        const float source = widen(sources[row].at[i]);
        BS_UNROLL for (int tap = 0; tap < kSide; ++tap) {
          if (row - tap >= 0 && row - tap < kRows) sums[s][tap].at[i] += source * gradients[row - tap].at[i];
        }
      }
    }
  }
}

// Through shared memory, whose pitch keeps a warp that spans two taps free of bank conflicts.
template <int kSide>
BS_DEVICE void store_stack(const Correlation& job, const TapStack& stack, int32_t split, int32_t slab,
                           const Sums (&sums)[kSide]) {
  count_round();
  const Columns& columns = job.columns;
  const int32_t packets = columns.by_slab_packets.divisor, pitch = kCorrelateThreads + packets % 8;
  Sums* shared = reinterpret_cast<Sums*>(dynamic_shared());
  BS_UNROLL for (int tap = 0; tap < kSide; ++tap) shared[tap * pitch + threadIdx.x] = sums[tap];
  __syncthreads();
  if (int32_t(threadIdx.x / kWarpSize * kWarpSize) < stack.height * packets) {
    int32_t tap = threadIdx.x;
    const int32_t packet = peel(tap, columns.by_slab_packets), channel = (slab * packets + packet) * kChannels;
    const bool is_real = tap < stack.height && channel < columns.channels;
    const Sums* terms = shared + (tap < kSide ? tap * pitch + packet : threadIdx.x);
    Sums total{};
    for (int32_t column = 0; column < columns.block_columns; ++column) {
      const Sums term = load_shared(terms + column * packets);
      BS_UNROLL for (int i = 0; i < kChannels; ++i) total.at[i] += term.at[i];
    }
    const int64_t line = int64_t{split} * job.taps + stack.first_tap + tap * stack.tap_step;
    store_global(reinterpret_cast<Sums*>(job.partial_sums + (is_real ? line * columns.channels + channel : 0)), total,
                 is_real);
  }
  __syncthreads();
}

template <typename Element, int kSide>
__global__ void __launch_bounds__(kCorrelateThreads, resident_blocks(kSide, sizeof(Element)))
    correlate_kernel(const __grid_constant__ Correlation job) {
  const Columns& columns = job.columns;
  int32_t split = blockIdx.x;
  const TapStack* stacks = job.stacks + peel(split, job.by_groups) * kSide;
  const int32_t slab = peel(split, columns.by_slabs);
  const Seat<kChannels> seat(columns, slab);
  Sums sums[kSide][kSide] = {};
  BS_ROLLED for (int32_t first = split * columns.block_columns; first < columns.count;
                 first += job.splits * columns.block_columns) {
    count_round();
    const int32_t column = min(first + seat.column, columns.count - 1);
    add_column<Element>(job, stacks, column, seat.channel, seat.is_taken && column == first + seat.column, sums);
  }
  BS_UNROLL for (int s = 0; s < kSide; ++s) store_stack(job, load_global(stacks + s), split, slab, sums[s]);
}

// A block takes 32 weights, and each of its warps a stripe of the splits.
template <typename Element>
__global__ void __launch_bounds__(kStripes* kWarpSize)
    add_splits_kernel(const __grid_constant__ Correlation job, const Magic by_channels, Element* filter_gradient) {
  const int lane = threadIdx.x % kWarpSize, stripe = threadIdx.x / kWarpSize;
  const int32_t count = job.taps * by_channels.divisor, number = blockIdx.x * kWarpSize + lane;
  int32_t tap = min(number, count - 1);
  const float* terms = job.partial_sums + tap;
  const int32_t pair = load_global(job.pairs + peel(tap, by_channels));
  float sum = 0;
  for (int32_t split = stripe; split < job.splits; split += kStripes)
    sum += load_global(terms + int64_t{split} * count);
  float* stripe_sums = reinterpret_cast<float*>(dynamic_shared());
  stripe_sums[threadIdx.x] = sum;
  __syncthreads();
  if (stripe > 0) return;
  for (int other = 1; other < kStripes; ++other) sum += stripe_sums[other * kWarpSize + lane];
  store_global(filter_gradient + pair * job.taps + tap, narrow<Element>(sum), number < count);
}

}  // namespace

void correlate(const Queue& queue, int32_t dtype, int32_t side, int32_t blocks, const Correlation& job,
               void* filter_gradient) {
  with_element<false>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, side == 3 ? correlate_kernel<Element, 3> : correlate_kernel<Element, longest_side(sizeof(Element))>,
           blocks, 1, kCorrelateThreads, side * (kCorrelateThreads + 8) * sizeof(Sums), job);
    launch(queue, add_splits_kernel<Element>, ceil_div(job.taps * job.columns.channels, kWarpSize), 1,
           kStripes * kWarpSize, kStripes * kWarpSize * sizeof(float), job, make_magic(job.columns.channels),
           static_cast<Element*>(filter_gradient));
  });
}

}  // namespace blocksparse::cuda::depthwise
