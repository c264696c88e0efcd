#include "core/causality.h"

#include <algorithm>

namespace blocksparse {
namespace {

bool may_be_time(const ImageGrid& forward, int axis) {
  const AxisRow& row = forward.axes[axis];
  const int64_t step = row.source_step;
  int64_t lowest = INT64_MAX, highest = INT64_MIN;  // output i reads the inputs i * step + lowest to i * step + highest
  for (const Run& run : forward.runs_of(axis, 0)) {
    if (run.count == 0) continue;
    const int64_t offset = run.first_source - run.first_result * step;
    lowest = std::min(lowest, offset), highest = std::max(highest, offset);
  }
  if (lowest >= highest) return false;  // one tap mixes nothing

  const bool pads_start = lowest < 0, pads_end = (row.result_size - 1) * step + highest >= row.source_size;
  const bool reads_only_the_past = highest <= 0;
  // As the convolution behind a causal transposed layer does. Without padding the outputs would stop short.
  const bool reads_only_the_future = !pads_start && row.result_size * step + lowest >= row.source_size;
  const bool is_sequence = forward.taps() == row.filter_size;
  return reads_only_the_past || reads_only_the_future || (is_sequence && !(pads_start && pads_end));
}

}  // namespace

bool may_be_causal(const ImageGrid& forward) {
  return may_be_time(forward, 0) || may_be_time(forward, 1) || may_be_time(forward, 2);
}

}  // namespace blocksparse
