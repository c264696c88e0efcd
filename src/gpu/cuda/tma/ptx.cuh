// The instructions of sm_90 that C++ cannot express. Shared memory goes by its 32-bit addresses. tests/shim has a twin
// of this file for the host.
#pragma once

#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/tma/arguments.h"

namespace blocksparse::cuda::tma {

#if __CUDA_ARCH__ >= 900
#define BS_HOPPER_ASM(text, ...) asm volatile(text __VA_ARGS__)
#else
#define BS_HOPPER_ASM(text, ...) asm volatile("trap;" __VA_ARGS__)
#endif

// Starts a kernel, so that the compiler spends no time on the rest of it for older GPUs, which never get it.
BS_DEVICE void require_sm_90() {
#if __CUDA_ARCH__ < 900
  __trap();
  __builtin_unreachable();
#endif
}

BS_DEVICE uint32_t first_shared_address() { return shared_address(dynamic_shared()); }

// A barrier's phase ends once it has had this many arrivals, and all the bytes that they announced.
BS_DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
  BS_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;", : : "r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine.
BS_DEVICE void fence_copy_engine() { BS_HOPPER_ASM("fence.proxy.async.shared::cta;", : : : "memory"); }

BS_DEVICE void arrive(uint32_t barrier) {
  BS_HOPPER_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];", : : "r"(barrier) : "memory");
}

BS_DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  BS_HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", : : "r"(barrier), "r"(bytes) : "memory");
}

// The whole warp waits for the end of the phase with this parity. A new barrier counts as past an odd phase.
BS_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
  uint32_t has_ended;
  do {
    BS_HOPPER_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }",
                  : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
  } while (!has_ended);
}

// Starts to copy a box, with zeros for what lies outside the tensor. `map` is a __grid_constant__ parameter.
BS_DEVICE void copy_box(uint32_t to, const TensorMap& map, int32_t channel, const int32_t (&at)[kAxes],
                        uint32_t barrier) {
  BS_HOPPER_ASM(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];",
      : : "r"(to), "l"(&map), "r"(channel), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(barrier) : "memory");
}

// As load_matrices, by address.
template <bool kTransposed, int kCount>
BS_DEVICE void load_matrices_at(uint32_t* m, uint32_t row) {
  static_assert(kCount == 4 || (kCount == 2 && kTransposed));
  if constexpr (kCount == 2) {
    BS_HOPPER_ASM("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];", : "=r"(m[0]),
                  "=r"(m[1]) : "r"(row) : "memory");
  } else if constexpr (kTransposed) {
    BS_HOPPER_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                  "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  } else {
    BS_HOPPER_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                  "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  }
}

// The reverse of load_matrices.
BS_DEVICE void store_matrices_at(uint32_t row, const uint32_t (&m)[4]) {
  BS_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};", : : "r"(row), "r"(m[0]), "r"(m[1]),
                "r"(m[2]), "r"(m[3]) : "memory");
}

BS_DEVICE Packet<uint32_t, 4> load_packet_at(uint32_t address) {
  Packet<uint32_t, 4> words;
  BS_HOPPER_ASM("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];", : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]),
                "=r"(words.at[3]) : "r"(address) : "memory");
  return words;
}

BS_DEVICE void store_packet_at(uint32_t address, const Packet<uint32_t, 4>& words) {
  BS_HOPPER_ASM("st.shared.v4.u32 [%0], {%1, %2, %3, %4};", : : "r"(address), "r"(words.at[0]), "r"(words.at[1]),
                "r"(words.at[2]), "r"(words.at[3]) : "memory");
}

// Two rounded elements in one word.
template <typename Element>
BS_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, Float16>) {
    BS_HOPPER_ASM("cvt.rn.f16x2.f32 %0, %1, %2;", : "=r"(word) : "f"(high), "f"(low));
  } else {
    BS_HOPPER_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;", : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// A kernel that is launched early may start once every block of the one before has called this, or ended.
BS_DEVICE void let_next_kernel_start() { BS_HOPPER_ASM("griddepcontrol.launch_dependents;", : : : "memory"); }

// Until the kernel before has ended, and its writes are visible. Returns at once unless this one was launched early.
BS_DEVICE void wait_for_previous_kernel() { BS_HOPPER_ASM("griddepcontrol.wait;", : : : "memory"); }

#undef BS_HOPPER_ASM

}  // namespace blocksparse::cuda::tma
