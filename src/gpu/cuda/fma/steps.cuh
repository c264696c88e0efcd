// What the FMA kernels share: a step is one feed of an item at one tap, and its sources are gathered by its runs.
#pragma once

#include "gpu/cuda/common/tiles.cuh"
#include "gpu/cuda/fma/kernels.h"

namespace blocksparse::cuda {

// Blocks that must fit a multiprocessor. Left to itself, the compiler spills registers to fit more.
template <typename Element>
constexpr int kFmaResident = sizeof(Element) == 8 ? 2 : 3;

// Position `at` reads the source at `offset` + the position's own offset, if at - first < count along every axis.
struct Step {
  int64_t offset;
  int32_t first[3], count[3];
  // The weight of result r is at weight + places[first_place + r] * place_stride. Negative for a step that is idle.
  int32_t weight, place_stride, first_place;
};

struct Lane {
  int64_t source_offset, result_offset;
  int32_t at[3];
};

// `links` holds the feed.
BS_DEVICE Step make_step(const ChannelGrid& grid, const Link* links, int32_t link_count, int32_t feed,
                         const Image& image, const Tensor& source, const int32_t (&runs)[3]) {
  while (link_count > 1) {
    const int32_t half = link_count / 2;
    const bool is_later = links[half].first_feed <= feed;
    links += is_later ? half : 0;
    link_count = is_later ? link_count - half : half;
  }
  const Link link = *links;
  const BlockView block = grid.view(link);
  const int32_t place = feed - link.first_feed, taps = image.magic_trs[0].divisor;

  Step step;
  int32_t tap = 0;
  // The sum may wrap for a tap far outside the image, but adding a position that it serves brings it back.
  uint64_t index = 0;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    const Run run = image.runs[runs[axis]];
    const AxisRow& row = image.axes[axis];
    step.first[axis] = image.by_result_step[axis].divide(run.first_result);
    step.count[axis] = run.count;
    index = index * row.source_size + (run.first_source - int64_t{step.first[axis]} * row.source_step);
    tap = tap * row.filter_size + run.tap;
  }
  step.offset = index * source.position_stride + grid.channels[block.first_source + place] * source.channel_stride;
  step.weight = (block.first_pair + place * block.source_step) * taps + tap;
  step.place_stride = block.result_step * taps;
  step.first_place = link.first_place;
  return step;
}

BS_DEVICE Step idle_step() { return {0, {0, 0, 0}, {0, 0, 0}, -1, 0, 0}; }

BS_DEVICE Lane make_lane(const Image& image, const Tile& tile, const Tensor& source, const Tensor& result,
                         int32_t number) {
  const Position position = tile.position(image, number);
  if (position.sample < 0) return {0, -1, {-1, -1, -1}};
  uint64_t index = 0;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    index = index * image.axes[axis].source_size + int64_t{position.at[axis]} * image.axes[axis].source_step;
  }
  const int64_t offset = (tile.first_sample + position.sample) * source.sample_stride + index * source.position_stride;
  return {offset, tile.result_offset(image, result, position), {position.at[0], position.at[1], position.at[2]}};
}

template <typename Element>
BS_DEVICE RealOf<Element> read_source(const Tensor& source, const Step& step, const Lane& lane) {
  bool lands = true;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    lands &= static_cast<uint32_t>(lane.at[axis] - step.first[axis]) < static_cast<uint32_t>(step.count[axis]);
  }
  const int64_t offset = static_cast<uint64_t>(step.offset) + lane.source_offset;
  return lands ? widen(static_cast<const Element*>(source.data)[offset]) : 0;
}

// Neighbouring threads read neighbouring memory in either layout. The odd pitch keeps both ways free of conflicts.
template <typename Element, int kPositions>
BS_DEVICE void gather_sources(const Tensor& source, const Step* steps, int step_count, const Lane* lanes,
                              RealOf<Element> (*to)[kPositions + 1]) {
  if (source.channels_last) {
    const int s = threadIdx.x % kFmaSteps;
    const Step step = steps[s];
    for (int p = threadIdx.x / kFmaSteps; p < kPositions; p += kFmaThreads / kFmaSteps) {
      to[s][p] = read_source<Element>(source, step, lanes[p]);
    }
  } else {
    const int p = threadIdx.x % kPositions;
    const Lane lane = lanes[p];
    for (int s = threadIdx.x / kPositions; s < step_count; s += kFmaThreads / kPositions) {
      to[s][p] = read_source<Element>(source, steps[s], lane);
    }
  }
}

// Each of the four warps takes a quarter of an item's lanes.
BS_DEVICE int rows_of_warp(int32_t lanes) { return max(lanes / 4, 1); }

// Calls body(std::integral_constant<int, rows_of_warp(lanes)>). The body is compiled for each width, so it should hold
// the products and little else.
template <int kMost, typename Body>
BS_DEVICE void with_rows(int32_t lanes, Body body) {
  if constexpr (kMost > 1) {
    if (lanes < 4 * kMost) return with_rows<kMost / 2>(lanes, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Shared memory of the FMA kernels. `operands` holds weights by step, or output gradients by position.
template <typename Real, int kPositions, int kOperands, int kLanes>
struct FmaShared {
  alignas(16) Real operands[kOperands][kLanes + 4];
  Real sources[kFmaSteps][kPositions + 1];
  Step steps[kFmaSteps];
  Lane lanes[kPositions];
};

}  // namespace blocksparse::cuda
