// The jobs of core/folding.h on a GPU. Each is queued and returns.
#pragma once

#include "core/folding.h"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {

void fold_vectors(const Queue& queue, const Folding& job);
void round_filter(const Queue& queue, const Rounding& job);

}  // namespace blocksparse::cuda
