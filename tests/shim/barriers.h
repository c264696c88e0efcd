// The barriers in shared memory (mbarrier), and the copies that report to them.
#pragma once

#include <cstdint>

namespace shim {

// Shared memory by its 32-bit addresses. It starts wherever its alignment of 16 bytes allows.
uint32_t first_shared_address();
char* shared_at(uint32_t address);

void init_barrier(uint32_t barrier, uint32_t arrivals);
void arrive(uint32_t barrier);
// What the thread has started to copy stays NaN until some warp waits for this barrier.
void arrive_after_copies(uint32_t barrier);
// False if it never ends.
bool wait_for_phase(uint32_t barrier, uint32_t parity, int line);

void start_block_of_barriers();
void finish_block_of_barriers();

}  // namespace shim
