#include "cpu/winograd_2d/patch_axis.h"

#include <algorithm>
#include <map>

#include "core/arithmetic.h"

namespace blocksparse::cpu {

std::optional<PatchAxis> PatchAxis::of(const AxisTaps& taps, int32_t results) {
  constexpr size_t kMostParts = 4;
  PatchAxis axis{taps.row, taps.positions, 0, results, {}};
  const int64_t step = taps.row.source_step;
  for (int32_t phase = 0; phase < taps.row.result_step; ++phase) {
    std::map<int64_t, std::map<int64_t, int32_t>> by_remainder;  // and then by offset
    for (const AxisTaps::Tap& tap : taps.of_phase(phase)) {
      by_remainder[tap.offset - floor_div(tap.offset, step) * step][tap.offset] = tap.index;
    }
    if (by_remainder.empty() || axis.parts.size() + by_remainder.size() > kMostParts) return {};
    for (const auto& [remainder, own] : by_remainder) {
      AxisPart part{nullptr,
                    phase,
                    own.begin()->first,
                    {},
                    remainder == by_remainder.begin()->first,
                    remainder == by_remainder.rbegin()->first};
      for (const auto& [offset, index] : own) {
        if (!axis.spacing) axis.spacing = (offset - part.offset) / step;
        if (offset != part.offset + int64_t(part.taps.size()) * axis.spacing * step) return {};
        part.taps.push_back(index);
      }
      part.size = std::find_if(std::begin(kWinogradSizes), std::end(kWinogradSizes), [&](const WinogradSize& size) {
        return size_t(size.taps) == part.taps.size() && size.results == (size.taps == 1 ? 1 : results);
      });
      if (part.size == std::end(kWinogradSizes)) return {};
      axis.parts.push_back(std::move(part));
    }
  }
  if (!axis.spacing && results > 1) return {};  // every part has one tap
  axis.spacing = std::max<int64_t>(axis.spacing, 1);
  return axis;
}

int64_t PatchAxis::units() const { return ceil_div(positions, unit()); }

Span PatchAxis::span(const AxisPart& part, int64_t position, int32_t patches, bool of_sources) const {
  const WinogradSize& size = *part.size;
  const int64_t count = patches * size.results + (of_sources ? size.taps - 1 : 0);
  const int64_t stride = of_sources ? row.source_step : row.result_step, step = stride * spacing;
  const int64_t start = position * stride + (of_sources ? part.offset : part.phase);
  const int64_t first = std::clamp<int64_t>(ceil_div(-start, step), 0, count);
  const int64_t end = ceil_div((of_sources ? row.source_size : row.result_size) - start, step);
  return {start, step, int32_t(first), int32_t(std::clamp(end, first, count))};
}

int64_t PatchAxis::patches_in(const AxisPart& part, int64_t length) const {
  const int64_t step = part.size->results * spacing;
  return length / step * spacing + std::min(length % step, spacing);
}

}  // namespace blocksparse::cpu
