// The kernels of 2-D Winograd, as the driver sees them. A patch is the results of one transform of both axes. A vector
// of channels is kept as [point][patch][lane], in floats.
//
// Results that come in half vectors would leave lanes idle, so two such tiles are folded into one. Each result then has
// two lanes, and a feed is a pair of neighbouring sources, which one load broadcasts.
#pragma once

#include "cpu/common/kernels.h"
#include "cpu/common/winograd.h"

namespace blocksparse::cpu {

constexpr int kPatchVectors = 2;  // the most in a tile

// The pixels under some patches that lie side by side.
struct PatchRun {
  int64_t offset;                    // of the first row and column, which may be padding
  uint32_t rows;                     // a bit for each that is in the image
  int32_t first_column, end_column;  // that are in the image
  int32_t patches, first_patch;
};

// Transforms the columns of a run, for one vector of channels, between the tensor and [column][point][lane].
struct ColumnTransform {
  void* tensor;
  int32_t channel, width;
  PatchRun run;
  int64_t row_step, column_step;
  int32_t columns;
  int64_t lead;  // elements to what the next call will use
  float* buffer;
  // The sums of a phase's subfilters add up in the result tensor.
  bool add;
  const Epilogue* epilogue;  // null before the last of them
};

struct ColumnTransforms {
  void (*sources_to_points)(const ColumnTransform&);
  void (*results_to_points)(const ColumnTransform&);
  void (*points_to_results)(const ColumnTransform&);
};

// Between a tile's weights for each tap, and those for one row of points.
struct WeightRow {
  float* taps;                 // [vector][feed][tap]
  const int64_t* tap_offsets;  // [row][column]
  const float* row_factors;
  int32_t rows;
  float* points;
  int64_t length;  // of each point
  int64_t feed_step, point_step;
};

struct WeightRowTransforms {
  void (*weights_to_points)(const WeightRow&);
  void (*points_to_weights)(const WeightRow&);  // adds to those that are there
  const float* factors;                         // [point][tap]
};

// For one row of points, multiplies a tile's sources by weights into results, or results by sources into weights.
struct PatchProduct {
  const float* sources;
  const int32_t* feed_offsets;
  float* weights;  // [point][vector][feed]
  float* results;
  int32_t feeds, vectors, points, patches;
  int64_t point_step, vector_step, weight_point_step;
  int32_t first_half;  // of a folded tile: how many of the feeds are its first half's
};

struct PatchProducts {
  void (*multiply)(const PatchProduct&);
  void (*correlate)(const PatchProduct&);
};

// The same for every dtype.
struct PatchKernels {
  PatchProducts whole, folded;
  // Between the weights of one half, as [feed][tap], and the same with pairs of feeds interleaved.
  void (*fold)(float* half, float* folded, int64_t pairs, int64_t taps);
  void (*unfold)(float* half, float* folded, int64_t pairs, int64_t taps);
  BySize<WeightRowTransforms> weights;
};

}  // namespace blocksparse::cpu
