// The host's twin of src/gpu/cuda/tma/ptx.cuh, which it hides by coming first on the include path.
#pragma once

#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/tma/arguments.h"
#include "shim/copy_engine.h"

namespace blocksparse::cuda::tma {

inline void require_sm_90() {
  if (shim::settings.architecture < 90) shim::fault("an instruction needs sm_90");
}

using shim::first_shared_address;
using shim::init_barrier;

inline void fence_copy_engine() {}
inline void arrive(uint32_t barrier) { shim::arrive(barrier, 0); }
inline void arrive_expecting(uint32_t barrier, uint32_t bytes) { shim::arrive(barrier, bytes); }
inline void wait_for_phase(uint32_t barrier, uint32_t parity, int line = __builtin_LINE()) {
  shim::wait_for_phase(barrier, parity, line);
}

inline void copy_box(uint32_t to, const TensorMap& map, int32_t channel, const int32_t (&at)[kAxes], uint32_t barrier) {
  shim::copy_box(to, &map, {channel, at[3], at[2], at[1], at[0]}, barrier);
}

template <bool kTransposed, int kCount>
void load_matrices_at(uint32_t* m, uint32_t row, int line = __builtin_LINE()) {
  shim::load_matrices(m, kCount, kTransposed, shim::shared_at(row), line);
}

inline void store_matrices_at(uint32_t row, const uint32_t (&m)[4], int line = __builtin_LINE()) {
  shim::store_matrices(shim::shared_at(row), m, line);
}

inline Packet<uint32_t, 4> load_packet_at(uint32_t address) { return packet_at<uint32_t, 4>(shim::shared_at(address)); }

inline void store_packet_at(uint32_t address, const Packet<uint32_t, 4>& words) {
  packet_at<uint32_t, 4>(shim::shared_at(address)) = words;
}

template <typename Element>
uint32_t narrow_pair(float low, float high) {
  return narrow<Element>(low).bits | uint32_t{narrow<Element>(high).bits} << 16;
}

// The shim runs one kernel at a time.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

}  // namespace blocksparse::cuda::tma
