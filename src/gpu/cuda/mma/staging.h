// How the tensor-core kernels use their shared memory.
#pragma once

#include <optional>

#include "core/problem.h"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {

// Nothing if it could not fit any device.
std::optional<Halo> make_halo(const ImageGrid& image);

// For `vectors` sources at a time, of at most `most_sources` in a row tile.
Staging make_staging(const Halo& halo, const ImageGrid& image, const Problem& call, const MmaShape& shape,
                     int32_t vectors, int32_t most_sources);

}  // namespace blocksparse::cuda
