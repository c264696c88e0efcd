// The ring of stages between a block's last warp, which only starts copies, and the others, which only multiply. Each
// stage has a barrier that says it is full and one that says it is free, so no warp ever waits for the whole block.
#pragma once

#include "gpu/cuda/tma/ptx.cuh"

namespace blocksparse::cuda::tma {

constexpr int kLanes = 32;

BS_DEVICE int lane_number() { return threadIdx.x % kLanes; }
// By a shuffle, so that the compiler knows that it is the same in all lanes.
BS_DEVICE int warp_number() { return __shfl_sync(~0u, int(threadIdx.x / kLanes), 0); }
BS_DEVICE int multiplying_warps() { return blockDim.x / kLanes - 1; }

// Addresses in shared memory.
struct Layout {
  BS_DEVICE static uint32_t full_barrier(int stage) { return first_shared_address() + stage * 8; }
  BS_DEVICE static uint32_t free_barrier(int stage) { return full_barrier(kMostStages + stage); }
  BS_DEVICE static uint32_t own_bytes(int warp) { return first_shared_address() + kBarrierBytes + warp * kWarpBytes; }
  BS_DEVICE static uint32_t first_stage() {
    return (first_shared_address() + bytes_before_stages(multiplying_warps())) / kSwizzleBytes * kSwizzleBytes;
  }
};

// All threads call this first.
BS_DEVICE void init_ring(const Ring& ring) {
  if (int(threadIdx.x) < ring.stages) {
    init_barrier(Layout::full_barrier(threadIdx.x), 1);
    init_barrier(Layout::free_barrier(threadIdx.x), multiplying_warps());
    fence_copy_engine();
  }
  __syncthreads();
}

// Where the copy engine put the 16 bytes that would lie at this address. Eight pixels whose numbers differ modulo 8
// then cover all the banks.
BS_DEVICE uint32_t swizzled(const Ring& ring, uint32_t address) { return address ^ (address >> 3 & ring.swizzle_mask); }

struct RingCursor {
  BS_DEVICE void advance(const Ring& ring) {
    if (++stage == ring.stages) stage = 0, parity ^= 1;
  }
  BS_DEVICE void wait_until_full() const { wait_for_phase(Layout::full_barrier(stage), parity); }
  // The lanes meet first, since one that fell two phases behind would wait for the wrong one.
  BS_DEVICE void wait_until_free() const {
    __syncwarp();
    wait_for_phase(Layout::free_barrier(stage), parity ^ 1);
    __syncwarp();
  }

  int32_t stage = 0;
  uint32_t parity = 0;
};

// The warp has read all that it wants of the stage.
BS_DEVICE void release_stage(int32_t stage) {
  __syncwarp();
  if (lane_number() == 0) arrive(Layout::free_barrier(stage));
}

BS_DEVICE int32_t panel_of(const Units& units, int32_t unit) {
  return unit - units.by_panels.divide(unit) * units.by_panels.divisor;
}

// The first position of a unit's tile, counted within a phase.
BS_DEVICE void locate_tile(const Units& units, int32_t unit, int32_t (&first)[kAxes]) {
  int32_t tile = units.by_panels.divide(unit);
  BS_UNROLL for (int axis = kAxes - 1; axis > 0; --axis) {
    const int32_t rest = units.by_tile_count[axis].divide(tile);
    first[axis] = (tile - rest * units.by_tile_count[axis].divisor) * units.tile_lengths[axis];
    tile = rest;
  }
  first[0] = tile * units.tile_lengths[0];
}

BS_DEVICE void copy_source_box(uint32_t to, const TensorMap& map, const Units& units, const Segments& segments,
                               int32_t channel, const int32_t (&first)[kAxes], uint32_t barrier) {
  for (int segment = 0; segment < segments.count; ++segment) {
    int32_t at[kAxes];
    BS_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
      at[axis] = first[axis] * units.source_steps[axis] + segments.shifts[segment][axis];
    }
    copy_box(to + segment * segments.pitch_bytes, map, channel, at, barrier);
  }
}

}  // namespace blocksparse::cuda::tma
