// One image axis, cut up into the patches of 2-D Winograd.
//
// Strides and dilation come down to parts, each a convolution with neither: the taps of one phase that read the same
// remainder of the sources, over every `spacing`-th position.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/common/taps.h"
#include "cpu/common/winograd.h"

namespace blocksparse::cpu {

struct AxisPart {
  const WinogradSize* size;
  int32_t phase;
  int64_t offset;             // of the first tap
  std::vector<int32_t> taps;  // their indices in the filter
  bool is_first, is_last;     // of its phase, whose parts add up
};

// The sources or the results under some consecutive patches.
struct Span {
  int64_t start, step;
  int32_t first, end;  // that are in the image
};

struct PatchAxis {
  // With `results` positions to a patch, if there are transforms for all parts.
  static std::optional<PatchAxis> of(const AxisTaps& taps, int32_t results);

  // Bands are a whole number of these long.
  int64_t unit() const { return results * spacing; }
  int64_t units() const;
  // Patches from `position` on, and the count of all within `length` positions.
  Span span(const AxisPart& part, int64_t position, int32_t patches, bool of_sources) const;
  int64_t patches_in(const AxisPart& part, int64_t length) const;

  // Calls visit(position, patches) for runs of up to `most` patches that cover a band.
  template <typename Visit>
  void for_each_run(const AxisPart& part, int64_t first, int64_t end, int64_t most, Visit visit) const {
    const int64_t step = part.size->results * spacing;
    for (int64_t start = first; start < std::min(first + spacing, end); ++start) {
      for (int64_t position = start; position < end; position += most * step) {
        visit(position, std::min(most, (end - position - 1) / step + 1));
      }
    }
  }

  AxisRow row;
  int64_t positions, spacing;
  int32_t results;
  std::vector<AxisPart> parts;
};

}  // namespace blocksparse::cpu
