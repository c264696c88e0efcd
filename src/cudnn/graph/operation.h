// A problem as a cuDNN operation.
#pragma once

#include "cudnn/engines.h"
#include "cudnn/graph/library.h"

namespace blocksparse::cudnn {

enum TensorId : int64_t { kInputId = 1, kFilterId, kOutputId };

Descriptor make_operation(const Problem& problem);

}  // namespace blocksparse::cudnn
