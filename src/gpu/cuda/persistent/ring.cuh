// The ring of stages between a block's last warps, which only start copies, and the others, which only multiply. Each
// stage has a barrier that says it is full and one that says it is free, so no warp ever waits for the whole block.
#pragma once

#include "gpu/cuda/persistent/arguments.h"
#include "gpu/cuda/persistent/ptx.cuh"

namespace blocksparse::cuda::persistent {

BS_DEVICE int lane_number() { return threadIdx.x % kWarpSize; }
// By a shuffle, so that the compiler knows that it is the same in all lanes.
BS_DEVICE int warp_number() { return __shfl_sync(~0u, int(threadIdx.x / kWarpSize), 0); }
BS_DEVICE int multiplying_warps() { return blockDim.x / kWarpSize - kLoadingWarps; }

// Addresses in shared memory.
struct Layout {
  BS_DEVICE static uint32_t full_barrier(int stage) { return first_shared_address() + stage * 8; }
  BS_DEVICE static uint32_t free_barrier(int stage) { return full_barrier(kMostStages + stage); }
  BS_DEVICE static uint32_t stage(const Ring& ring, int stage) {
    return (first_shared_address() + kBytesBeforeStages) / kSwizzleBytes * kSwizzleBytes + stage * ring.stage_bytes;
  }
};

// All threads call this first.
BS_DEVICE void init_ring(const Ring& ring) {
  if (int(threadIdx.x) < ring.stages) {
    init_barrier(Layout::full_barrier(threadIdx.x), kLoadingWarps * kWarpSize);
    init_barrier(Layout::free_barrier(threadIdx.x), multiplying_warps());
  }
  __syncthreads();
}

// Where the 16 bytes are that would lie at this address. Eight pixels whose numbers differ modulo 8 then cover all the
// banks.
BS_DEVICE uint32_t swizzled(const Ring& ring, uint32_t address) {
  return address ^ (address >> 3 & (ring.pixel_bytes - 16));
}

BS_DEVICE void wait_or_give_up(const Ring& ring, uint32_t barrier, uint32_t parity) {
  if (wait_for_phase(barrier, parity)) return;
  if (!ring.stall_flag) __trap();
  *ring.stall_flag = 1;
  end_thread();
}

struct RingCursor {
  BS_DEVICE void advance(const Ring& ring) {
    if (++stage == ring.stages) stage = 0, parity ^= 1;
  }
  BS_DEVICE void wait_until_full(const Ring& ring) const { wait_or_give_up(ring, Layout::full_barrier(stage), parity); }
  BS_DEVICE void wait_until_free(const Ring& ring) const {
    wait_or_give_up(ring, Layout::free_barrier(stage), parity ^ 1);
  }

  int32_t stage = 0;
  uint32_t parity = 0;
};

// The warp has read all that it wants of the stage.
BS_DEVICE void release_stage(int32_t stage) {
  __syncwarp();
  if (lane_number() == 0) arrive(Layout::free_barrier(stage));
}

// The first position of a tile, counted within a phase.
BS_DEVICE void locate_tile(const Tiles& tiles, int32_t tile, int32_t (&first)[kAxes]) {
  BS_UNROLL for (int axis = kAxes - 1; axis > 0; --axis) {
    const int32_t rest = tiles.by_count[axis].divide(tile);
    first[axis] = (tile - rest * tiles.by_count[axis].divisor) * tiles.lengths[axis];
    tile = rest;
  }
  first[0] = tile * tiles.lengths[0];
}

}  // namespace blocksparse::cuda::persistent
