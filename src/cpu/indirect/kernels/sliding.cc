// Depthwise tiles that slide along a row.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/indirect/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int kPositions = 8;

template <typename Element, int kTaps, int kStride>
void slide(const SlidingRow& original) {
  constexpr int kColumns = (kPositions - 1) * kStride + kTaps;
  const SlidingRow job = original;
  const auto* sources = static_cast<const Element*>(job.source);
  for (int64_t first = 0; first < job.positions; first += kPositions) {
    const int64_t left = first * kStride + job.first_column, start = job.result_offset + first * job.channels;
    const int count = smaller<int64_t>(kPositions, job.positions - first);
    uint32_t inside = 0;
    for (int i = 0; i < kColumns; ++i) inside |= uint32_t{uint64_t(left + i) < uint64_t(job.columns)} << i;

    for (const VectorTile* tile = job.tiles.rows; tile != job.tiles.rows + job.tiles.size; ++tile) {
      const int64_t channel = tile->first_channel;
      // The next positions' results, and their sources in the rows that no earlier row of results has read.
      const int64_t lead = (job.channels >= 4 * kFloats ? 1 : 3) * kPositions * job.channels;
      BS_UNROLL for (int p = 0; p < kPositions; ++p) {
        prefetch<true>(static_cast<Element*>(job.result), start + channel + lead + p * job.channels);
      }
      for (int row = 0; row < smaller<int64_t>(kStride, job.rows.size); ++row) {
        const int64_t at = job.rows.rows[job.tap_step > 0 ? job.rows.size - 1 - row : row].source_offset + channel;
        BS_UNROLL for (int i = 0; i < kPositions * kStride; ++i) {
          prefetch<false>(sources, at + lead * kStride + (left + i) * job.channels);
        }
      }
      Floats sums[kPositions];
      BS_UNROLL for (auto& sum : sums) sum = Floats{};
      for (const FilterRow* row = job.rows.rows; row != job.rows.rows + job.rows.size; ++row) {
        const float* from = job.weights + tile->first_weight * job.live_taps + int64_t{row->leftmost_tap} * kFloats;
        Floats weights[kTaps];
        BS_UNROLL for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load(from + tap * job.tap_step * kFloats);
        int64_t at = row->source_offset + left * job.channels + channel;
        BS_UNROLL for (int i = 0; i < kColumns; ++i, at += job.channels) {
          if (!(inside >> i & 1)) continue;
          const Floats values = in_register(load(sources + at));
          BS_UNROLL for (int tap = i % kStride; tap < kTaps; tap += kStride) {
            if (i >= tap && i - tap < kPositions * kStride) sums[(i - tap) / kStride] += weights[tap] * values;
          }
        }
      }
      const auto finisher = Finisher<Element>::along_channels(*job.epilogue, channel);
      finisher.template finish<kPositions>(sums, [&](const Element* tensor, int p) BS_INLINE_LAMBDA {
        return load(tensor + start + smaller(p, count - 1) * job.channels + channel);
      });
      BS_UNROLL for (int p = 0; p < kPositions; ++p) {
        if (p < count) store(static_cast<Element*>(job.result) + start + p * job.channels + channel, sums[p]);
      }
    }
  }
}

}  // namespace

template <>
const SlidingKernels& compiled<SlidingKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    if constexpr (std::is_same_v<Element, double>) {
      return SlidingKernels{};
    } else {
      return SlidingKernels{{{slide<Element, 3, 1>, slide<Element, 3, 2>},
                             {slide<Element, 5, 1>, slide<Element, 5, 2>},
                             {slide<Element, 7, 1>, slide<Element, 7, 2>}}};
    }
  });
}

}  // namespace blocksparse::cpu
