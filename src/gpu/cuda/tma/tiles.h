// The image's side of a TMA program: how taps form stacks, and how a tile lies in its boxes. arguments.h has the terms.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/plan.h"
#include "gpu/cuda/tma/launch.h"

namespace blocksparse::cuda::tma {

using Extent = std::array<int32_t, kAxes>;

struct Stack {
  int32_t phase;  // in Stencil::phases
  int32_t height, taps[kTallestStack];
  int32_t segment;
  Extent shift;  // of its first tap, in pixels of the segment
};

// A call's image tables as the copy engine sees them.
struct Stencil {
  // Nothing where the copy engine cannot express the geometry.
  static std::optional<Stencil> of(const ImageGrid& image, int64_t batch);

  std::vector<Stack> stacks(int32_t tallest) const;

  struct Tap {
    int32_t index, segment, shift;
  };
  struct Axis {
    int32_t result_size, source_size, result_step, source_step, filter_size;
    int32_t positions;                     // in a phase
    int32_t reach;                         // the largest shift
    std::vector<int32_t> segment_starts;   // the source of position 0 at shift 0
    std::vector<std::vector<Tap>> phases;  // the taps that ever land in the image
  };

  std::array<Axis, kAxes> axes;
  std::vector<Extent> phases, segments;  // the segments' starts
  bool has_dead_taps = false;
  int32_t row_axis = 0, row_spacing = 1;  // a column's rows lie this many positions apart
};

struct Tile {
  Tile(const Stencil& stencil, int32_t row_count, const Extent& tile_lengths);

  // The few tiles of this many rows that waste least, for each number of groups of columns.
  static std::vector<Tile> promising(const Stencil& stencil, int32_t rows);

  // In groups of 16, arranged to keep each 8 apart in the banks of shared memory.
  std::vector<Column> columns(const Stencil& stencil) const;
  int32_t pixel_of(const Stack& stack) const;
  Units units(const Stencil& stencil, int32_t panels) const;
  Segments segments(const Stencil& stencil, int32_t pixel_bytes) const;
  Boxes source_boxes(const Stencil& stencil, int32_t channels, int32_t box_channels) const;
  std::string explain() const;

  // A box must start where the swizzle's pattern does, which is every 8 pixels.
  int32_t source_pixels() const { return segment_count * padded(volume(box_lengths)); }
  int32_t loaded_pixels() const { return segment_count * volume(box_lengths); }
  int32_t result_pixels() const { return padded(volume(lengths)); }

  static int32_t volume(const Extent& extent) { return extent[0] * extent[1] * extent[2] * extent[3]; }
  static int32_t padded(int32_t pixels) { return (pixels + 7) / 8 * 8; }
  static int32_t index_in(const Extent& extent, const Extent& at) {
    return ((at[0] * extent[1] + at[1]) * extent[2] + at[2]) * extent[3] + at[3];
  }

  int32_t rows, column_groups, segment_count;
  Extent lengths, box_lengths, next_row{};
  int64_t count = 1;          // in the whole batch
  double bank_conflicts = 1;  // passes through shared memory for each that is needed
};

}  // namespace blocksparse::cuda::tma
