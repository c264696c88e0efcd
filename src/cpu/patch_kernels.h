// The inner loops of Winograd's algorithm in two dimensions, with vectors along the channels of a channels-last tensor.
// A patch is the results of one transform. A vector of channels is kept as [point][patch][lane], in floats.
//
// Results that come in half vectors would leave lanes idle, so two such strips are folded into one. Each result then
// has two lanes, and a "feed" is a pair of neighbouring sources, which one load broadcasts.
#pragma once

#include <cstdint>

#include "core/tables.h"

namespace blocksparse::cpu {

// The pixels under some patches that lie side by side.
struct Stripe {
  int64_t offset;                    // of the first row and column, which may be padding
  uint32_t rows;                     // a bit for each that is in the image
  int32_t first_column, end_column;  // that are in the image
  int32_t patches, first_patch;
};

// Transforms the columns of a stripe, for one vector of channels, between the tensor and [column][point][lane].
struct StripeTransform {
  void* channels;
  Stripe stripe;
  int64_t row_step, column_step;
  int32_t columns, width;  // the width is in channels
  int64_t lead;            // elements to what the next call will use
  float* buffer;
  const void* bias;  // of these channels
  bool relu, add;
};

// Between a strip's weights for each tap, and those for one row of points.
struct WeightRow {
  float* taps;                 // [vector][feed][tap]
  const int64_t* tap_offsets;  // [row][column]
  const float* row_factors;
  int32_t rows;
  float* points;
  int64_t length;  // of each point
  int64_t feed_step, point_step;
};

// For one row of points, multiplies a strip's sources by weights into results, or results by sources into weights.
struct PatchProduct {
  const float* sources;
  const int32_t* feed_offsets;
  float* weights;  // [point][vector][feed]
  float* results;
  int32_t feeds, vectors, points, patches;
  int64_t point_step, vector_step, weight_point_step;
  int32_t first_half;  // of a folded strip: how many of the feeds are its first half's
};

struct PatchProducts {
  void (*multiply)(const PatchProduct&);
  void (*correlate)(const PatchProduct&);
};

struct PatchKernels {
  int32_t strip_vectors;
  PatchProducts whole, folded;
  // Between the weights of one half, as [feed][tap], and the same with pairs of feeds interleaved.
  void (*fold)(float* half, float* folded, int64_t pairs, int64_t taps);
  void (*unfold)(float* half, float* folded, int64_t pairs, int64_t taps);
};

}  // namespace blocksparse::cpu
