// The barriers in shared memory (mbarrier), and what else takes shared memory by its 32-bit addresses. All needs sm_80.
// tests/shim has a twin of this file for the host.
#pragma once

#include "gpu/cuda/common/elements.cuh"

namespace blocksparse::cuda::persistent {

BS_DEVICE uint32_t first_shared_address() { return shared_address(dynamic_shared()); }

// A barrier's phase ends once it has had this many arrivals.
BS_DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
  BS_AMPERE_ASM("mbarrier.init.shared.b64 [%0], %1;", : : "r"(barrier), "r"(arrivals) : "memory");
}

BS_DEVICE void arrive(uint32_t barrier) {
  BS_AMPERE_ASM("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }", : : "r"(barrier) : "memory");
}

// One arrival, once all the copies that this thread has started have landed. The thread does not wait.
BS_DEVICE void arrive_after_copies(uint32_t barrier) {
  BS_AMPERE_ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", : : "r"(barrier) : "memory");
}

// The whole warp waits for the end of the phase with this parity. A new barrier counts as past an odd phase. False
// after some seconds of trying. Tries are counted and not timed, since the clock runs on while another process has the
// GPU.
BS_DEVICE bool wait_for_phase(uint32_t barrier, uint32_t parity) {
  constexpr uint32_t kMostTries = 1 << 26;
  BS_ROLLED for (uint32_t tries = 0, has_ended; tries < kMostTries; ++tries) {
#if __CUDA_ARCH__ >= 900
    BS_AMPERE_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }",
                  : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
    if (has_ended) return true;
#else
    BS_AMPERE_ASM("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }",
                  : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
    if (has_ended) return true;
    __nanosleep(20);  // which leaves the issue slots to the warps that it waits for
#endif
  }
  return false;
}

[[noreturn]] BS_DEVICE void end_thread() {
  asm volatile("exit;" : : : "memory");
  __builtin_unreachable();
}

// If `is_wanted`, starts to copy 16 aligned bytes, or to write zeros without reading if `is_real` is false. The
// second-level cache fetches the whole line, since other boxes want the rest of it.
BS_DEVICE void copy_async_to(uint32_t to, uintptr_t from, bool is_real, bool is_wanted) {
  BS_AMPERE_ASM(
      "{ .reg .pred skip, wanted; setp.eq.u32 skip, %2, 0; setp.ne.u32 wanted, %3, 0; "
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }",
      : : "r"(to), "l"(from), "r"(uint32_t{is_real}), "r"(uint32_t{is_wanted}) : "memory");
}

// As load_matrices, by address.
template <bool kTransposed, int kCount>
BS_DEVICE void load_matrices_at(uint32_t* m, uint32_t row) {
  static_assert(kCount == 4 || (kCount == 2 && kTransposed));
  if constexpr (kCount == 2) {
    BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];", : "=r"(m[0]),
                  "=r"(m[1]) : "r"(row) : "memory");
  } else if constexpr (kTransposed) {
    BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                  "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  } else {
    BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                  "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  }
}

}  // namespace blocksparse::cuda::persistent
