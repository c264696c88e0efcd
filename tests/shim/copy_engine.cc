#include "shim/copy_engine.h"

#include <cuda.h>

#include <cstring>
#include <map>
#include <vector>

#include "shim/device.h"
#include "shim/threads.h"

namespace shim {
namespace {

constexpr int kRank = 5;

struct TensorMap {
  const char* address;
  uint64_t sizes[kRank], strides[kRank];
  uint16_t spans[kRank];
  uint8_t steps[kRank];
  uint32_t swizzle_bytes;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

TensorMap decode(const void* opaque) {
  TensorMap map;
  std::memcpy(&map, opaque, sizeof map);
  return map;
}

struct Landing {
  uint32_t address;
  char bytes[16];
};

struct Barrier {
  void try_to_end_phase() {
    if (missing_arrivals > 0) return;
    for (const Landing& landing : in_flight) std::memcpy(shared_at(landing.address), landing.bytes, 16);
    missing_bytes -= 16 * in_flight.size();
    in_flight.clear();
    if (missing_bytes < 0) fault("more bytes reached a barrier than were announced");
    if (missing_bytes == 0) parity ^= 1, missing_arrivals = arrivals;
  }

  uint32_t arrivals, missing_arrivals, parity;
  int64_t missing_bytes;
  std::vector<Landing> in_flight;
};

auto& barriers = *new std::map<uint32_t, Barrier>;

Barrier& barrier_at(uint32_t address) {
  const auto found = barriers.find(address);
  if (found == barriers.end()) fault("a barrier is used before it is set up");
  return found->second;
}

}  // namespace

uint32_t first_shared_address() { return 1024 + settings.seed % 64 * 16; }

char* shared_at(uint32_t address) {
  char* place = shared_memory() + (int64_t{address} - first_shared_address());
  check_shared_chunk(place);
  return place;
}

void init_barrier(uint32_t barrier, uint32_t arrivals) {
  shared_at(barrier & -16);
  if (barrier % 8) fault("a barrier is misaligned");
  barriers[barrier] = {arrivals, arrivals, 0, 0, {}};
}

void arrive(uint32_t address, uint32_t expected_bytes) {
  Barrier& barrier = barrier_at(address);
  if (barrier.missing_arrivals-- == 0) fault("a barrier has more arrivals in one phase than it was set up for");
  if ((barrier.missing_bytes += expected_bytes) >= 1 << 20) fault("a barrier counts fewer than 2^20 bytes");
  if (barrier.missing_bytes == 0) barrier.try_to_end_phase();
  end_turn_soon();  // so that a stage that is released too early is refilled at once
}

void wait_for_phase(uint32_t address, uint32_t parity, int line) {
  static const Collective nothing = [](void* const(&)[kLanes]) {};
  for (meet_warp(nothing, nullptr, line);; wait_for_other_warps(line)) {
    Barrier& barrier = barrier_at(address);
    if (barrier.parity == parity) barrier.try_to_end_phase();
    if (barrier.parity != parity) break;
  }
}

void copy_box(uint32_t to, const void* tensor_map, const int32_t (&at)[kRank], uint32_t barrier) {
  const TensorMap map = decode(tensor_map);
  // The documented alignment is 128 bytes, but the pattern is only certain from its own start.
  if (to % (8 * map.swizzle_bytes)) fault("a box does not start where the pattern of its swizzle does");
  if (at[0] % 8) fault("a box starts at a misaligned address");
  std::vector<Landing>& in_flight = barrier_at(barrier).in_flight;
  for (int32_t index[kRank] = {}; index[kRank - 1] < map.spans[kRank - 1]; to += 16) {
    Landing& landing = in_flight.emplace_back(Landing{to ^ (to >> 3 & (map.swizzle_bytes - 16)), {}});
    std::memset(shared_at(landing.address), 0xFF, 16);
    uint64_t offset = 0;
    bool is_inside = true;
    for (int dimension = 0; dimension < kRank; ++dimension) {
      const uint64_t place = int64_t{at[dimension]} + index[dimension];
      is_inside &= place < map.sizes[dimension];
      offset += place * map.strides[dimension];
    }
    if (is_inside) std::memcpy(landing.bytes, map.address + offset, 16);
    index[0] += 8;
    for (int dimension = 0; dimension < kRank - 1 && index[dimension] >= map.spans[dimension]; ++dimension) {
      index[dimension] = 0, index[dimension + 1] += map.steps[dimension + 1];
    }
  }
}

const void* tensor_of(const void* tensor_map) { return decode(tensor_map).address; }

void start_block_of_barriers() { barriers.clear(); }

void finish_block_of_barriers() {
  for (const auto& [address, barrier] : barriers) {
    if (!barrier.in_flight.empty()) fault("a block ended with copies in flight");
  }
}

}  // namespace shim

// Refuses what the driver's documentation rules out, and what the shim does not model.
CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* spans,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  shim::TensorMap map{static_cast<const char*>(address), {}, {}, {}, {}, 16u << swizzle};
  bool is_valid = rank == shim::kRank && reinterpret_cast<uintptr_t>(address) % 16 == 0 &&
                  2 * spans[0] == map.swizzle_bytes && sizes[0] % 8 == 0;
  for (int dimension = 0; is_valid && dimension < shim::kRank; ++dimension) {
    map.sizes[dimension] = sizes[dimension], map.spans[dimension] = spans[dimension];
    map.steps[dimension] = steps[dimension], map.strides[dimension] = dimension ? strides[dimension - 1] : 2;
    is_valid = sizes[dimension] - 1 < uint64_t{1} << 32 && spans[dimension] - 1 < 256 && steps[dimension] - 1 < 8 &&
               (dimension == 0 || (map.strides[dimension] % 16 == 0 && map.strides[dimension] < uint64_t{1} << 40));
  }
  std::memcpy(encoded, &map, sizeof map);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
