// 2-D Winograd transforms both axes of a channels-last image. Its vectors run along the channels, so nothing is
// transposed and small images fill the lanes.
#pragma once

#include "cpu/common/pass.h"
#include "cpu/winograd_2d/patch_axis.h"
#include "cpu/winograd_2d/tiling.h"

namespace blocksparse::cpu {

struct PatchChoice {
  std::array<PatchAxis, 2> axes;
  int64_t samples;
  std::array<int64_t, 2> lengths;  // of a band
  const TileGrouping* grouping;
  TaskGrid tasks;  // a split is one band, or for the filter gradient a run of them
  bool has_private_weights;
};

std::shared_ptr<const Pass> make_winograd_2d_pass(const Request& request, std::shared_ptr<const PatchTiling> tiling,
                                                  PatchChoice choice);

}  // namespace blocksparse::cpu
