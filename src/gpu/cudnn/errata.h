// cuDNN's engines that are known to give wrong results, or to fault. docs/internals/cudnn.md gives the sources.
#pragma once

#include "gpu/cudnn/engines.h"

namespace blocksparse::cudnn {

// `engine` is its global index, and `version` as cudnnGetVersion gives it: 92301 for 9.23.1.
bool is_known_faulty(const GroupedConvolution& convolution, int64_t engine, int64_t version);

}  // namespace blocksparse::cudnn
