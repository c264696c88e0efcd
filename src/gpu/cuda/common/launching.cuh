// Checked launches.
#pragma once

#include <algorithm>

#include "core/arithmetic.h"
#include "core/plan.h"
#include "gpu/cuda/common/arguments.h"
#include "gpu/cuda/common/checked.cuh"

namespace blocksparse::cuda {

template <typename... Parameters>
void launch(const Queue& queue, void (*kernel)(Parameters...), int64_t x, int64_t y, int threads, int shared_bytes,
            const std::common_type_t<Parameters>&... arguments) {
  require(x <= queue.most_blocks[0] && y <= queue.most_blocks[1], "a launch of ", x, " by ", y,
          " blocks exceeds the device's limits");
  // The limit belongs to the kernel, which other threads may launch with other sizes, so it is always the largest.
  if (shared_bytes > 48 * 1024) {
    int device, most;
    BS_CHECKED(cudaGetDevice(&device));
    BS_CHECKED(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    BS_CHECKED(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(x, y);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  BS_CHECKED(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls body(part of the job, blocks along x, blocks along y) as often as the limits of a grid require.
template <typename Body>
void for_each_grid(const Queue& queue, Convolution job, Body body) {
  const int64_t blocks_of_tile = int64_t{job.by_items.divisor} * job.by_phases.divisor;
  const int64_t most_tiles = std::max<int64_t>(queue.most_blocks[0] / blocks_of_tile, 1);
  const int64_t groups = ceil_div(job.image.batch, job.image.axes[0].tile_samples);
  for (job.first_group = 0; job.first_group < groups; job.first_group += queue.most_blocks[1]) {
    for (int64_t tile = 0; tile < job.image.tile_count; tile += most_tiles) {
      job.first_tile = tile;
      body(job, std::min(most_tiles, job.image.tile_count - tile) * blocks_of_tile,
           std::min<int64_t>(queue.most_blocks[1], groups - job.first_group));
    }
  }
}

inline int64_t split_count(const Correlation& job) { return ceil_div(job.tiles_in_all, job.tiles_in_split); }

}  // namespace blocksparse::cuda
