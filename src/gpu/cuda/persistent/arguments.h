// What the persistent kernels are given. They follow a program that the host derives from the plan's BSR tables.
//
// A thread block keeps one *panel*, a part of the channel map, and walks over tiles of the image. Its last four warps
// copy *boxes* into shared memory: 16 to 64 channels of a tile, with its halo. A *pixel* is one position's channels
// within a box. A tile is a set of *columns*, all with the same number of rows, and a warp multiplies 16 columns at a
// time. One loaded row of sources serves a stack of up to three taps (common/stencil.h), which is what keeps narrow
// blocks from being bound by shared memory. A *step* multiplies two halves, each 8 source channels at one stack, into
// a *strip* of 16 or 32 result channels.
#pragma once

#include "gpu/cuda/common/arguments.h"

namespace blocksparse::cuda::persistent {

constexpr int kWarpColumns = 16;
constexpr int kTallestStack = 3;
constexpr int kMostStages = 32;
constexpr int kLoadingWarps = 4;

// The work of one thread block.
struct alignas(16) Assignment {
  int32_t first_tile, tile_step;
  int32_t first_box, box_count;  // of its panel
  int32_t source_boxes;          // the others are of the output gradient
  int32_t panel;
  int32_t first_partial, panel_fragments;  // the filter gradient's partial sums, as [replica][fragment]
};

struct Tiles {
  int32_t count;
  Magic by_count[kAxes];
  int32_t lengths[kAxes];
};

// Shared memory holds the barriers and then the stages, which are filled in turn.
struct Ring {
  int32_t stages, stage_bytes, pixel_bytes;
  int32_t* stall_flag;  // as in Tensors
};
constexpr int kSwizzleBytes = 1024;  // after which the pattern repeats
constexpr int kBytesBeforeStages = 2 * kMostStages * 8 + kSwizzleBytes - 16;

// Where a pixel of a box comes from.
struct alignas(8) Pixel {
  static constexpr int32_t kZeros = -1, kUnused = -2;
  int32_t offset;  // in positions from the box's corner, or one of the above
  uint32_t place;  // from the corner along each axis, in bit fields that each have a spare bit on top
};

// A channels-last tensor, and the boxes that are cut from it.
struct BoxedImage {
  const void* data;
  const Pixel* pixels;  // in whole warps, and then kLoadingWarps more, which are fetched ahead
  int32_t pixel_count, box_bytes, channels;
  int32_t sizes[kAxes];
  int32_t steps[kAxes], starts[kAxes], spans[kAxes];  // a box's corner is first position * step + start
  int32_t field_shifts[kAxes];
  uint32_t spare_bits;
};

// What both kinds of kernel have.
struct Walk {
  const Assignment* assignments;
  Tiles tiles;
  Ring ring;
  const int32_t* box_channels;  // [box][16 bytes of a pixel]: the first of 8 channels, or -1
  BoxedImage sources;
  int32_t row_bytes;  // between a column's rows in a box of sources. A multiple of 8 pixels, so it keeps the swizzle
};

struct alignas(8) Column {
  uint16_t source_pixel;  // of its first row
  bool is_real;           // or else a spare lane
  uint8_t at[kAxes];
};

// One B operand of an mma, or one accumulator of the filter gradient: two halves by 8 results.
struct alignas(16) Fragment {
  int32_t blocks[2];
  int16_t taps[2];
  int16_t depths[2];  // where the map's blocks overlap, so many BSR blocks in a row are added up. 0 is all zeros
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

// One strip in one phase, on 16 columns. A warp's list ends with a task whose channel is -1. Its first_step is the way
// back to the start of the list, and its first_fragment that to the block's next tile.
struct alignas(16) Task {
  int32_t channel, first_step, first_fragment;
  uint16_t keeps_from;  // the first box that a later task of the warp reads
  uint8_t column_group, first_step_fragments;
  uint8_t phase[kAxes];
};

struct Convolution {
  Walk walk;
  const Task* tasks;  // [panel][warp][task]
  int32_t tasks_pitch;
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
  int tallest_stack;
  int most_warps;  // that the registers allow, besides those that load
};
constexpr ConvolveShape kConvolveShapes[] = {{4, 2, 3, 12}, {7, 2, 3, 8}, {8, 2, 3, 8}, {14, 2, 3, 4},
                                             {4, 4, 1, 12}, {6, 4, 1, 8}, {7, 4, 3, 4}};

// ---- The filter gradient ----

constexpr int kCorrelateWarps = 12, kMostJobSteps = 8;
constexpr int kBoxesCopiedTogether = 4;  // which share the work of finding their pixels

// As many steps as a warp has registers to sum.
BS_ANYWHERE constexpr int most_job_steps(int height, int groups) {
  return 18 / (height * groups) < kMostJobSteps ? 18 / (height * groups) : kMostJobSteps;
}

// Steps of one shape and one strip, whose sums a warp keeps from the first tile to the last. Offsets lead into the
// stage, which holds all the boxes of a panel, and are in units of 16 bytes.
struct alignas(16) Job {
  uint16_t first_fragment;  // among the panel's
  uint8_t shape, step_count;
  uint8_t replica;               // warps with the same job take turns at the groups of columns
  uint16_t gradient_offsets[2];  // of each 16 results
  uint16_t source_offsets[2][kMostJobSteps];
};

// A box of gradients is [row][column], with zeros for a spare lane.
struct Correlation {
  Walk walk;
  BoxedImage gradients;
  int32_t rows, column_groups, replicas;
  const Job* jobs;  // [panel][warp]
  const Column* columns;
  float* partial_sums;  // [partial][lane][4]
};

// Where a fragment's partial sums are.
struct alignas(16) Partials {
  int32_t first, step, count;
};

}  // namespace blocksparse::cuda::persistent
