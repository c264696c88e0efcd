// The copies around cuDNN, which needs each call's channels and weights side by side and cannot add to a result.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cudnn/copies.h"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 8192;

int64_t blocks_for(const Queue& queue, int64_t elements) {
  return std::min({ceil_div(elements, kThreads), kMostBlocks, int64_t{queue.most_blocks[0]}});
}

// Walks a tensor in the order of its memory, a whole grid at a time. It counts instead of dividing.
class Walk {
 public:
  BS_DEVICE Walk(const ImageShape& shape, int32_t channels)
      : shape_(shape),
        sizes_{shape.channels_last ? channels : shape.positions, shape.channels_last ? shape.positions : channels} {
    split(blockIdx.x * kThreads + threadIdx.x, at_);
    split(gridDim.x * kThreads, step_);
  }

  BS_DEVICE bool is_done() const { return at_[2] >= shape_.batch; }
  BS_DEVICE int32_t channel() const { return shape_.channels_last ? at_[0] : at_[1]; }

  // The same sample and position, in a tensor of `width` channels.
  BS_DEVICE int64_t offset(int32_t width, int32_t column) const {
    if (shape_.channels_last) return (at_[2] * shape_.positions + at_[1]) * width + column;
    return (at_[2] * width + column) * shape_.positions + at_[0];
  }

  BS_DEVICE void advance() {
    BS_UNROLL for (int digit = 0; digit < 2; ++digit) {
      at_[digit] += step_[digit];
      if (at_[digit] >= sizes_[digit]) at_[digit] -= sizes_[digit], ++at_[digit + 1];
    }
    at_[2] += step_[2];
  }

 private:
  BS_DEVICE void split(uint32_t number, int64_t (&digits)[3]) const {
    BS_UNROLL for (int digit = 0; digit < 2; ++digit) {
      const uint32_t quotient = number < sizes_[digit] ? 0 : number / static_cast<uint32_t>(sizes_[digit]);
      digits[digit] = number - quotient * sizes_[digit];
      number = quotient;
    }
    digits[2] = number;
  }

  const ImageShape shape_;
  const int64_t sizes_[2];
  int64_t at_[3], step_[3];
};

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    gather_channels_kernel(const ImageShape shape, const Element* __restrict__ from, int32_t from_channels,
                           const int32_t* __restrict__ channels, int32_t count, Element* __restrict__ to) {
  for (Walk walk(shape, count); !walk.is_done(); walk.advance()) {
    to[walk.offset(count, walk.channel())] = from[walk.offset(from_channels, channels[walk.channel()])];
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Combination job) {
  const auto* scratch = static_cast<const Element*>(job.scratch);
  for (Walk walk(job.shape, job.channels); !walk.is_done(); walk.advance()) {
    const int32_t channel = walk.channel();
    const int64_t offset = walk.offset(job.channels, channel);
    Element& result = static_cast<Element*>(job.result)[offset];
    RealOf<Element> sum = job.adds_result ? widen(result) : 0;
    for (int32_t index = job.first_terms[channel]; index < job.first_terms[channel + 1]; ++index) {
      const Term term = job.terms[index];
      sum += widen(scratch[term.offset + walk.offset(term.width, term.column)]);
    }
    result = finish<Element>(job.epilogue, sum, channel, offset);
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    move_weights_kernel(const Table<WeightMove> moves, int64_t count, uint32_t taps, bool to_copy, Element* filter,
                        Element* copy) {
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads) {
    int32_t row = 0;
    for (int32_t left = moves.size; left > 1; left -= left / 2) {
      if (moves[row + left / 2].first_in_copy <= index) row += left / 2;
    }
    const WeightMove move = moves[row];
    uint32_t place = index - move.first_in_copy;
    if (place >= static_cast<uint32_t>(move.count)) continue;  // a gap that aligns the next call
    if (move.inputs_last) {
      const uint32_t input = place % move.inputs, line = place / move.inputs;
      place = (line / taps * move.inputs + input) * taps + line % taps;
    }
    Element& weight = filter[move.first_in_filter + place];
    to_copy ? copy[index] = weight : weight = copy[index];
  }
}

}  // namespace

void gather_channels(const Queue& queue, int32_t dtype, const ImageShape& shape, const void* from,
                     int32_t from_channels, Table<int32_t> channels, void* to) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, gather_channels_kernel<Element>, blocks_for(queue, shape.batch * shape.positions * channels.size), 1,
           kThreads, 0, shape, static_cast<const Element*>(from), from_channels, channels.rows, channels.size,
           static_cast<Element*>(to));
  });
}

void combine(const Queue& queue, int32_t dtype, const Combination& job) {
  with_element<true>(dtype, [&](auto element) {
    launch(queue, combine_kernel<decltype(element)>,
           blocks_for(queue, job.shape.batch * job.shape.positions * job.channels), 1, kThreads, 0, job);
  });
}

void move_weights(const Queue& queue, int32_t dtype, Table<WeightMove> moves, int64_t count, int32_t taps, bool to_copy,
                  void* filter, void* copy) {
  with_element<true>(dtype, [&](auto element) {
    using Element = decltype(element);
    launch(queue, move_weights_kernel<Element>, blocks_for(queue, count), 1, kThreads, 0, moves, count, taps, to_copy,
           static_cast<Element*>(filter), static_cast<Element*>(copy));
  });
}

}  // namespace blocksparse::cuda
