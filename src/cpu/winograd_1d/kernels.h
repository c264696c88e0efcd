// The kernels that 1-D Winograd adds to those of direct convolution and to the transforms of images.
#pragma once

#include "cpu/common/winograd.h"

namespace blocksparse::cpu {

// For rows of any length.
struct WeightTransforms {
  void (*weights_to_points)(const Transform&);
  void (*points_to_weights)(const Transform&);
};

}  // namespace blocksparse::cpu
