#include "shim/barriers.h"

#include <cstring>
#include <map>

#include "shim/device.h"
#include "shim/threads.h"

namespace shim {
namespace {

struct Barrier {
  void try_to_end_phase() {
    if (missing_arrivals > 0) return;
    finish_copies(in_flight);
    parity ^= 1, missing_arrivals = arrivals;
  }

  uint32_t arrivals, missing_arrivals, parity;
  std::vector<Copy> in_flight;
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
  barriers[barrier] = {arrivals, arrivals, 0, {}};
}

void arrive(uint32_t address) {
  if (is_planted(PlantedFault::kLostArrival)) return;
  Barrier& barrier = barrier_at(address);
  if (barrier.missing_arrivals-- == 0) fault("a barrier has more arrivals in one phase than it was set up for");
  if (barrier.in_flight.empty()) barrier.try_to_end_phase();
  end_turn_soon();  // so that a stage that is released too early is refilled at once
}

void arrive_after_copies(uint32_t address) {
  std::vector<Copy>&own = unfinished_copies(), &in_flight = barrier_at(address).in_flight;
  in_flight.insert(in_flight.end(), own.begin(), own.end());
  own.clear();
  arrive(address);
}

bool wait_for_phase(uint32_t address, uint32_t parity, int line) {
  static const Collective nothing = [](void* const(&)[kLanes]) {};
  for (meet_warp(nothing, nullptr, line);; wait_for_other_warps(line)) {
    Barrier& barrier = barrier_at(address);
    if (barrier.parity == parity) barrier.try_to_end_phase();
    if (barrier.parity != parity || is_deadlocked()) return barrier.parity != parity;
  }
}

void start_block_of_barriers() { barriers.clear(); }

void finish_block_of_barriers() {
  for (const auto& [address, barrier] : barriers) {
    if (!barrier.in_flight.empty()) fault("a block ended with copies that no warp has waited for");
  }
}

}  // namespace shim
