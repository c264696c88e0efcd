// The keywords and functions that nvcc gives device code.
#pragma once

#include <cstring>

#include "shim/instructions.h"
#include "shim/threads.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline void __syncthreads(int line = __builtin_LINE()) { shim::meet_block(line); }

inline void __syncwarp(int line = __builtin_LINE()) { shim::ballot(~0u, false, line); }
inline void __nanosleep(unsigned) {}

inline uint32_t __ballot_sync(uint32_t mask, bool vote, int line = __builtin_LINE()) {
  return shim::ballot(mask, vote, line);
}

template <typename T>
T __shfl_sync(uint32_t mask, T value, int from_lane, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shim::shuffle(mask, bits, from_lane, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int flipped, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped, line);
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

[[noreturn]] inline void __trap() { shim::fault("the kernel trapped"); }

// One thread runs at a time.
inline void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }
inline void atomicMin(unsigned long long* least, unsigned long long value) { *least = value < *least ? value : *least; }

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}
