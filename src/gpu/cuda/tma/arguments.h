// What the TMA kernels are given. They follow a program that the host derives from the plan's BSR tables.
//
// The copy engine of sm_90 (TMA) brings *boxes* into shared memory: 16 to 64 channels of a tile's sources with their
// halo, padding included. A *pixel* is one position's channels within a box. A tile is a set of *columns*, all with the
// same number of rows, and a warp multiplies 16 columns at a time. Taps that lie one row apart form a *stack*: one
// loaded row of sources then serves up to three rows of results, which is what keeps narrow blocks from being bound by
// shared memory. A *step* multiplies two halves, each 8 source channels at one stack, into a *strip* of 16 or 32
// result channels. A *panel* is the work of one thread block on one tile.
#pragma once

#include "core/tables.h"

namespace blocksparse::cuda::tma {

constexpr int kAxes = 4;  // the batch, and then the image's three
constexpr int kWarpColumns = 16;
constexpr int kTallestStack = 3;
constexpr int kMostSegments = 8;
constexpr int kMostStages = 32;

// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// The source is split by the strides into segments, so that neighbouring columns are neighbouring pixels.
struct Segments {
  int32_t count, pitch_bytes;
  int32_t shifts[kMostSegments][kAxes];  // from the tile's first source
};

// A unit of work is tile * panels + panel. A thread block takes every gridDim.x-th.
struct Units {
  int32_t count;
  Magic by_panels, by_tile_count[kAxes];
  int32_t tile_lengths[kAxes], source_steps[kAxes];
};

// Shared memory holds the barriers, a few bytes for each warp, and then the stages, which are filled in turn.
struct Ring {
  int32_t stages, stage_bytes;
  uint32_t swizzle_mask;  // the bits of an address that the copy engine flips
};
constexpr int kBarrierBytes = 2 * kMostStages * 8;
constexpr int kWarpBytes = 512;
constexpr int kSwizzleBytes = 1024;  // after which the pattern repeats

BS_ANYWHERE constexpr int32_t bytes_before_stages(int32_t warps) {
  return kBarrierBytes + warps * kWarpBytes + kSwizzleBytes - 16;
}

struct alignas(8) Column {
  static constexpr uint16_t kNone = 0xFFFF;
  uint16_t source_pixel, result_pixel;  // of its first row. A lane with no column has no result
  uint8_t at[kAxes];
};

// One B operand of an mma, or one accumulator of the filter gradient: two halves by 8 results.
struct alignas(16) Fragment {
  int32_t blocks[2], taps[2];  // a block of -1 is all zeros
};

struct Fragments {
  const Fragment* fragments;
  const int32_t* pairs;  // of the BSR matrix
  int32_t count, taps;
};

// Which of a strip's groups of 8 results a step multiplies into, and the height of its stacks.
struct StepShape {
  int height, first_group, groups;
  bool is_masked;  // it has source channels that are in no block, whose NaNs must reach nothing

  BS_ANYWHERE constexpr int fragments() const { return height * groups; }
  BS_ANYWHERE constexpr int number() const { return height | first_group << 2 | groups << 3 | is_masked << 6; }
};

// ---- The forward pass and the input gradient ----

struct alignas(16) Step {
  uint32_t halves[2];      // the box within the panel << 16 | the offset into it, in units of 16 bytes
  uint8_t shape;           // StepShape::number
  uint8_t next_fragments;  // of the task's next step, or 0 at its end
  uint8_t masks[2];        // the connected channels of each half
};

// One strip in one phase, on 16 columns. A warp's list ends with a task whose channel is -1.
struct alignas(16) Task {
  int32_t channel, first_step, first_fragment;
  uint16_t keeps_from;  // the first box that a later task of the warp reads; in the last task, the number of boxes
  uint8_t column_group, first_step_fragments;
  uint8_t phase[kAxes];
};

struct Convolution {
  Units units;
  Segments segments;
  Ring ring;
  int32_t box_bytes;  // that arrive, in all segments
  int32_t pixel_bytes, row_bytes;
  const int32_t* boxes;  // [panel][box]: the first channel, and then -1
  const Task* tasks;     // [panel][warp][task]
  int32_t boxes_pitch, tasks_pitch;
  const Step* steps;
  const Column* columns;
  const void* packed;

  void* result;
  int32_t result_channels, result_sizes[kAxes], result_steps[kAxes];
  int32_t row_axis;
  Magic by_row_step;   // from one row of a column to the next, in positions of the result
  int64_t row_stride;  // the same in elements
};

struct ConvolveShape {
  int rows, groups;  // of a warp's accumulators
  int most_warps;    // that the registers allow, besides the one that loads
};
constexpr ConvolveShape kConvolveShapes[] = {{4, 2, 15}, {7, 2, 11}, {8, 2, 11}, {14, 2, 7}, {4, 4, 15}, {6, 4, 11}};

// ---- The filter gradient ----

constexpr int kCorrelateWarps = 15, kMostJobSteps = 8;

// As many steps as a warp has registers to sum.
BS_ANYWHERE constexpr int most_job_steps(int height, int groups) {
  return 18 / (height * groups) < kMostJobSteps ? 18 / (height * groups) : kMostJobSteps;
}

// A stage holds all the boxes of a panel. Their list ends with one whose channel is -1.
struct alignas(8) StageBox {
  int32_t channel;
  uint16_t offset;  // in units of 16 bytes
  bool is_gradient;
};

// Steps of one shape and one strip, whose sums a warp keeps from the first tile to the last.
struct alignas(16) Job {
  int32_t first_fragment;
  uint8_t shape, step_count;
  uint8_t replica;           // warps with the same job take turns at the groups of columns
  uint16_t gradient_offset;  // offsets into the stage, in units of 16 bytes
  uint16_t source_offsets[2][kMostJobSteps];
};

struct Correlation {
  Units units;
  Segments segments;
  Ring ring;
  int32_t source_box_bytes, gradient_box_bytes;
  int32_t pixel_bytes, source_row_bytes, gradient_row_bytes;
  int32_t rows, column_groups, replicas;
  const StageBox* boxes;  // [panel][box]
  int32_t boxes_pitch;
  const Job* jobs;  // [panel][warp]
  const Column* columns;
  float* partial_sums;  // [split][replica][fragment][lane][4]
  int32_t fragment_count;
};

}  // namespace blocksparse::cuda::tma
