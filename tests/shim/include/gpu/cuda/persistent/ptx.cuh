// The host's twin of src/gpu/cuda/persistent/ptx.cuh, which it hides by coming first on the include path.
#pragma once

#include "gpu/cuda/common/elements.cuh"
#include "shim/barriers.h"

namespace blocksparse::cuda::persistent {

using shim::arrive;
using shim::arrive_after_copies;
using shim::first_shared_address;
using shim::init_barrier;

inline bool wait_for_phase(uint32_t barrier, uint32_t parity, int line = __builtin_LINE()) {
  return shim::wait_for_phase(barrier, parity, line);
}

[[noreturn]] inline void end_thread() { shim::abandon_launch(); }

inline void copy_async_to(uint32_t to, uintptr_t from, bool is_real, bool is_wanted) {
  const void* source = reinterpret_cast<const void*>(from);
  if (shim::settings.counting) {
    shim::record(shim::Access::kCopyTarget, 16, is_wanted ? shim::shared_at(to) : nullptr);
    return shim::record(shim::Access::kCopySource, 16, is_wanted && is_real ? source : nullptr);
  }
  if (is_wanted) copy_async(shim::shared_at(to), source, is_real);
}

template <bool kTransposed, int kCount>
void load_matrices_at(uint32_t* m, uint32_t row, int line = __builtin_LINE()) {
  shim::load_matrices(m, kCount, kTransposed, shim::shared_at(row), line);
}

}  // namespace blocksparse::cuda::persistent
