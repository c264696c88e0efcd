// The forward pass and the input gradient.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/depthwise/column.cuh"

namespace blocksparse::cuda::depthwise {
namespace {

template <typename Element>
class ColumnSums {
 public:
  static constexpr int kChannels = 16 / sizeof(Element);
  using Channels = Packet<Element, kChannels>;

  template <int kHeight>
  BS_DEVICE void add(const Convolution& job, const TapStack& stack, const Rows& rows, int32_t channel) {
    Channels sources[kRows + kHeight - 1];
    rows.load(job.source, sources);
    const Element* filter = static_cast<const Element*>(job.weights) + channel;
    float weights[kHeight][kChannels];
    BS_UNROLL for (int tap = 0; tap < kHeight; ++tap) {
      const int32_t offset = (stack.first_tap + tap * stack.tap_step) * job.columns.channels;
      const Channels packet = load_global(reinterpret_cast<const Channels*>(filter + offset));
      BS_UNROLL for (int i = 0; i < kChannels; ++i) weights[tap][i] = widen(packet.at[i]);
    }
    BS_UNROLL for (int row = 0; row < kRows + kHeight - 1; ++row) {
      BS_UNROLL for (int i = 0; i < kChannels; ++i) {
        const float source = widen(sources[row].at[i]);
        BS_UNROLL for (int tap = 0; tap < kHeight; ++tap) {
          if (row - tap >= 0 && row - tap < kRows) sum(row - tap, i) += source * weights[tap][i];
        }
      }
    }
  }

  BS_DEVICE void store(const Convolution& job, const bs_epilogue& epilogue, const Rows& rows, int32_t channel) {
    if (epilogue.scale || epilogue.bias) {
      BS_UNROLL for (int i = 0; i < kChannels; ++i) {
        const ScaleAndBias<Element> affine(epilogue, channel + i);
        BS_UNROLL for (int row = 0; row < kRows; ++row) sum(row, i) = affine(sum(row, i));
      }
    }
    if (epilogue.residual) {
      Channels residuals[kRows];
      rows.load(epilogue.residual, residuals);
      BS_UNROLL for (int i = 0; i < kRows * kChannels; ++i) sums_[i] +=
          widen(residuals[i / kChannels].at[i % kChannels]);
    }
    activate(epilogue, sums_);
    BS_UNROLL for (int row = 0; row < kRows; ++row) {
      Packet<std::conditional_t<kChannels == 4, float, uint32_t>, 4> words;
      BS_UNROLL for (int i = 0; i < 4; ++i) {
        if constexpr (kChannels == 4) words.at[i] = sum(row, i);
        if constexpr (kChannels == 8) words.at[i] = narrow_pair<Element>(sum(row, 2 * i), sum(row, 2 * i + 1));
      }
      rows.store(static_cast<Element*>(job.result), row, words);
    }
  }

 private:
  BS_DEVICE float& sum(int row, int channel) { return sums_[row * kChannels + channel]; }

  float sums_[kRows * kChannels] = {};
};

template <typename Element>
__global__ void __launch_bounds__(kConvolveThreads, 2)
    convolve_kernel(const __grid_constant__ Convolution job, const bs_epilogue epilogue) {
  const Columns& columns = job.columns;
  int32_t block = blockIdx.x;
  const Seat<ColumnSums<Element>::kChannels> seat(columns, peel(block, columns.by_slabs));
  const int32_t number = block * columns.block_columns + seat.column, column = min(number, columns.count - 1);
  const bool is_real = seat.is_taken && number == column;
  const Top top(columns, columns.sources, column, seat.channel);
  BS_ROLLED for (int32_t index = 0; index < job.phase_count; ++index) {
    ColumnSums<Element> sums;
    const Phase phase = load_global(job.phases + index);
    BS_ROLLED for (int32_t next = phase.first_stack; next < phase.end_stack; ++next) {
      count_round();
      const TapStack stack = load_global(job.stacks + next);
      const Rows rows(columns, columns.sources, top, stack, is_real);
#define BS_STACK(height)                                       \
  case height:                                                 \
    sums.template add<height>(job, stack, rows, seat.channel); \
    break
      switch (stack.height) {
        BS_STACK(5);
        BS_STACK(4);
        BS_STACK(3);
        BS_STACK(2);
        default:
          BS_STACK(1);
      }
#undef BS_STACK
    }
    count_round();
    const Top result(columns, columns.results, column, seat.channel);
    sums.store(job, epilogue, Rows(columns, columns.results, result, load_global(job.phases + index), is_real),
               seat.channel);
  }
}

}  // namespace

void convolve(const Queue& queue, int32_t dtype, int32_t blocks, const Convolution& job, const bs_epilogue& epilogue) {
  with_element<false>(dtype, [&](auto element) {
    launch(queue, convolve_kernel<decltype(element)>, blocks, 1, kConvolveThreads, 0, job, epilogue);
  });
}

}  // namespace blocksparse::cuda::depthwise
