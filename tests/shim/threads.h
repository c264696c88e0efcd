// Runs the threads of a grid, and is what they call to meet one another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shim/device.h"

struct dim3 {
  constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int kLanes = 32;

// Returns what went wrong, or nothing.
std::string run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// The rest is for a running kernel. Threads meet only if they come from the same line.
[[noreturn]] void fault(const char* cause);
// Ends the launch with no error, as a kernel does whose threads all give up.
[[noreturn]] void abandon_launch();
// Whether this fault is planted in the running block.
bool is_planted(PlantedFault kind);
void meet_block(int line);
// The collective runs once for the warp, on the operands of all its lanes.
using Collective = void (*)(void* const (&operands)[kLanes]);
void meet_warp(Collective collective, void* operands, int line);

// The warp can go no further until another has done something, and tries again on its next turn.
void wait_for_other_warps(int line);
// True once all the warps of the block wait for one another.
bool is_deadlocked();
// Gives the other warps a turn at this one's next collective.
void end_turn_soon();

char* shared_memory();
void check_shared_chunk(const void* address);  // of 16 bytes

struct Copy {
  void* to;
  char bytes[16];
};
void start_copy(void* shared, const void* bytes);
std::vector<Copy>& unfinished_copies();  // of the running thread
void finish_copies(std::vector<Copy>& copies);

}  // namespace shim
