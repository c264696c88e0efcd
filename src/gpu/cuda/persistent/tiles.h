// The image's side of a program: how a tile lies in its boxes. arguments.h has the terms.
#pragma once

#include "gpu/cuda/common/stencil.h"
#include "gpu/cuda/persistent/arguments.h"

namespace blocksparse::cuda::persistent {

// A BoxedImage before its table is on the device, and without its tensor.
struct BoxLayout {
  BoxedImage image;
  std::vector<Pixel> pixels;
};

class Tile {
 public:
  // The few tiles of this many rows that waste least, for each number of groups of columns. None has bank conflicts.
  static std::vector<Tile> promising(const Stencil& stencil, int32_t rows);

  // In groups of 16, arranged to keep each 8 apart in the banks of shared memory.
  std::vector<Column> columns(const Stencil& stencil) const;
  int32_t pixel_of(const Stack& stack) const { return stack.segment * segment_pitch_ + pixel_at(stack.shift); }
  int32_t row_pixels(const Stencil& stencil) const { return pitches_[stencil.row_axis] * stencil.row_spacing; }
  Tiles tiles(const Stencil& stencil) const;
  BoxLayout source_box(const Stencil& stencil, int32_t channels, int32_t pixel_bytes) const;
  BoxLayout gradient_box(const Stencil& stencil, int32_t channels, int32_t pixel_bytes) const;
  std::string explain() const;

  int32_t result_pixels() const { return rows * column_groups * kWarpColumns; }

  int32_t rows, column_groups;
  Extent lengths;
  int64_t count = 1;                          // in the whole batch
  int32_t source_pixels = 0;                  // the room that a box takes, in whole patterns of the swizzle
  double copied_pixels = 1;                   // of those, the ones that are written
  double read_sources = 1, real_results = 1;  // the positions within the image, in the mean

 private:
  Tile(const Stencil& stencil, int32_t row_count, const Extent& tile_lengths);

  int32_t pixel_at(const Extent& at) const {
    return at[0] * pitches_[0] + at[1] * pitches_[1] + at[2] * pitches_[2] + at[3] * pitches_[3];
  }
  std::vector<Extent> first_rows(const Stencil& stencil) const;
  bool lay_out(const Stencil& stencil);

  Extent box_lengths_, pitches_{};
  int32_t segment_pitch_ = 0;
};

}  // namespace blocksparse::cuda::persistent
