// The kernel that computes one result channel of one sample as plain sums, for any map, geometry and layout.
#pragma once

#include "cpu/common/kernels.h"

namespace blocksparse::cpu {

struct LoneResult {
  // Of one sample of an image, in elements.
  struct Steps {
    int64_t start, channel, position;
  };

  const ChannelGrid& grid;
  const ImageGrid& image;
  const Item& item;
  int32_t row;
  Table<Run> runs[3];  // of all phases of each axis
  int64_t taps, positions;
  const void *source, *filter;
  void* result;
  Steps source_steps, result_steps;
  const Epilogue& epilogue;
  float* sums;  // room for the positions, in whole vectors
};

struct LoneResultKernels {
  void (*compute)(const LoneResult&);  // null for float64
};

}  // namespace blocksparse::cpu
