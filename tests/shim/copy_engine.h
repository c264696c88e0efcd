// The copy engine of sm_90 (TMA) and the barriers in shared memory that it reports to.
#pragma once

#include <cstdint>

namespace shim {

// Shared memory by its 32-bit addresses. It starts wherever its alignment of 16 bytes allows.
uint32_t first_shared_address();
char* shared_at(uint32_t address);

void init_barrier(uint32_t barrier, uint32_t arrivals);
void arrive(uint32_t barrier, uint32_t expected_bytes);
void wait_for_phase(uint32_t barrier, uint32_t parity, int line);
// `at` counts from the innermost dimension. The box is NaN until some warp waits for its barrier.
void copy_box(uint32_t to, const void* tensor_map, const int32_t (&at)[5], uint32_t barrier);
const void* tensor_of(const void* tensor_map);

void start_block_of_barriers();
void finish_block_of_barriers();

}  // namespace shim
