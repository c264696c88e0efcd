// The kernels of pointwise convolution, as the driver sees them.
//
// A strip is a few vectors of pixels. Its sources are transposed into planes, one for each channel, a chunk of channels
// at a time. The chunk stays in the first-level cache while every tile passes over it, and adds to its results' planes.
#pragma once

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

constexpr int kStripVectors = 3, kStripTileRows = 4;

// A tile's products with one chunk. A step is one feed: the offset of its plane, and a weight for each row.
struct Segment {
  int32_t steps, rows;
  int32_t results[kStripTileRows];
};

// Evenly spaced rows of cache lines, of which each segment fetches a few.
struct Fetch {
  uintptr_t at, row_end;
  int64_t row_bytes, row_step, lines_left, lines_of_segment;
};

struct Strip {
  int32_t pixels, vectors;
  const float* const* sources;  // of each pixel, to the end of the last vector
  float *source_planes, *result_planes;
  // The results are this range of channels, in pixels that lie side by side.
  int32_t first_result, result_count;
  float* tensor;
  int64_t offset, pixel_step;  // in elements
  Fetch results, residual, next_sources;
};

struct PointwiseKernels {  // null where the instruction set or the dtype has none
  void (*pack)(const Strip&, int32_t first_channel, int32_t count);
  void (*multiply)(Strip&, Table<Segment>, const uint16_t* offsets, const float* weights, bool adds);
  void (*unpack)(const Strip&, const Epilogue&);
};

}  // namespace blocksparse::cpu
