#include "core/causality.h"

#include <algorithm>

namespace blocksparse {
namespace {

bool may_be_time(const ImageGrid& forward, int axis, bool has_padding_after) {
  const AxisRow& row = forward.axes[axis];
  const int64_t step = row.source_step;
  int64_t lowest = INT64_MAX, highest = INT64_MIN;  // output i reads the inputs i * step + lowest to i * step + highest
  for (const Run& run : forward.runs_of(axis, 0)) {
    if (run.count == 0) continue;
    const int64_t offset = run.first_source - run.first_result * step;
    lowest = std::min(lowest, offset), highest = std::max(highest, offset);
  }
  if (lowest >= highest) return false;  // one tap mixes nothing

  // An image's layer with 3 taps, a stride of 2 and one position of padding at each end may never reach the last one.
  const bool is_sequence = forward.taps() == row.filter_size;
  const bool reads_past_the_end = (row.result_size - 1) * step + highest >= row.source_size;
  const bool pads_start = lowest < 0, pads_end = reads_past_the_end || (has_padding_after && !is_sequence);
  // With a stride, an output's present is the whole frame of inputs up to the next output's.
  const bool reads_only_the_past = highest < step && highest < -lowest;
  return !pads_start || !pads_end || reads_only_the_past;
}

}  // namespace

bool may_be_causal(const ImageGrid& forward, const std::optional<Window>& window) {
  for (int axis = 0; axis < kImageAxes; ++axis) {
    if (may_be_time(forward, axis, window && window->has_padding_after(axis))) return true;
  }
  return false;
}

}  // namespace blocksparse
