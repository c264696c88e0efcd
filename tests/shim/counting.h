// With the setting `counting`, a launch skips its products and copies, and counts what they would ask of an H100.
#pragma once

#include <cstdint>
#include <string>

#include "shim/threads.h"

namespace shim {

enum class Access : uint8_t { kRound, kProduct, kShuffle, kSharedLoad, kCopyTarget, kCopySource, kLoad, kStore };

// All the lanes of a warp record the same accesses. The address of one that takes no part is null.
void record(Access access, int bytes = 0, const void* address = nullptr);
// The warp also gives way to the others, since the caches must see them all advance together.
void start_round(int line);

// Of one access of a warp to shared memory.
struct SharedCycles {
  int all, in_conflict;
};
SharedCycles shared_cycles(const uintptr_t* addresses, int bytes);

// For the scheduler.
void start_counting_launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes);
void start_counting_block();
void count_recorded(int warp);  // once its lanes have met
void finish_counting_launch();

// A JSON list of the launches since the last call, which also empties the caches.
std::string take_counts();

}  // namespace shim
