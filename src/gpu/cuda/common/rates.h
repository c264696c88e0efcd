// The rates that all the cost models share, in cycles of one multiprocessor. They follow from what NVIDIA and others
// have published of the H100, and have not been fitted to measurements of ours.
#pragma once

#include <algorithm>

#include "gpu/cuda/common/candidate.h"

namespace blocksparse::cuda {

constexpr double kMmaCycles = 1.6;              // one mma.sync of 16x8x16, with all four tensor cores at work
constexpr double kMatrixLoadCycles = 4;         // 512 bytes from shared memory, or from the first-level cache
constexpr double kCacheByteCycles = 1.0 / 26;   // from the second-level cache
constexpr double kMemoryByteCycles = 1.0 / 12;  // from memory, with all multiprocessors at work
constexpr double kLatencyCycles = 1000;         // of memory
constexpr double kLaunchCycles = 2500;

// What each image's one trip through memory takes.
inline double memory_cycles(const Request& request) {
  const ChannelGrid& channels = request.plan.channel_grid(request.problem.pass);
  const ImageGrid& image = request.plan.image_grid(request.problem.pass);
  const double elements = double(channels.source_channels) * image.source_positions() +
                          double(channels.result_channels) * image.result_positions();
  return elements * element_bytes(request.problem.dtype) * request.problem.batch * kMemoryByteCycles /
         request.device.multiprocessors;
}

// Of any kernel that issues so many operations on the tensor cores, after one that packs or before one that adds.
inline double least_cycles(const Request& request, double flops) {
  const double products = flops / (2 * 16 * 8 * 16) * kMmaCycles / request.device.multiprocessors;
  return 2 * kLaunchCycles + std::max(products, memory_cycles(request));
}

}  // namespace blocksparse::cuda
