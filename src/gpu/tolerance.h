// How far two right results may lie apart, for operands that are uniform from -1/2 to 1/2.
#pragma once

#include <vector>

#include "gpu/cuda/common/candidate.h"

namespace blocksparse::gpu {

struct Tolerance {
  Tolerance(const cuda::Request& request, const bs_epilogue& epilogue);

  float relative;               // to the result: both are rounded, and may fall to either side
  std::vector<float> absolute;  // for each channel of the result. The filter gradient has one for all weights
};

}  // namespace blocksparse::gpu
