// A convolution as a cuDNN operation.
#pragma once

#include "gpu/cudnn/engines.h"
#include "gpu/cudnn/graph/library.h"

namespace blocksparse::cudnn {

enum TensorId : int64_t { kInputId = 1, kFilterId, kOutputId };

Descriptor make_operation(const GroupedConvolution& convolution);

}  // namespace blocksparse::cudnn
