// Each dtype's way to and from the type of its sums.
#pragma once

#include <cstring>

#include "blocksparse.h"
#include "core/tables.h"
#include "gpu/cuda/common/ptx.cuh"

#define BS_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define BS_UNROLL _Pragma("unroll")
#define BS_ROLLED _Pragma("unroll 1")
#else
#define BS_UNROLL
#define BS_ROLLED
#endif

namespace blocksparse::cuda {

template <typename Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

BS_DEVICE float widen(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
BS_DEVICE float widen(float value) { return value; }
BS_DEVICE double widen(double value) { return value; }

template <typename Element>
BS_DEVICE Element narrow(RealOf<Element> value) {
  if constexpr (std::is_same_v<Element, Float16>) {
    return round_to_float16(value);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return round_to_bfloat16(value);
  } else {
    return value;
  }
}

// Elements that move in one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packet {
  T at[kCount];
};

template <typename T, int kCount>
BS_DEVICE Packet<T, kCount>& packet_at(void* address) {
  return *static_cast<Packet<T, kCount>*>(address);
}

template <typename T, int kCount>
BS_DEVICE const Packet<T, kCount>& packet_at(const void* address) {
  return *static_cast<const Packet<T, kCount>*>(address);
}

// Returns the remainder, and leaves the quotient in n.
BS_DEVICE int32_t peel(int32_t& n, const Magic& by) {
  const int32_t quotient = by.divide(n), remainder = n - quotient * by.divisor;
  n = quotient;
  return remainder;
}

// Calls body(Element{}).
template <bool kWithDouble, typename Body>
void with_element(int32_t dtype, Body body) {
  if (dtype == BS_FLOAT16) body(Float16{});
  if (dtype == BS_BFLOAT16) body(BFloat16{});
  if (dtype == BS_FLOAT32) body(float{});
  if constexpr (kWithDouble) {
    if (dtype == BS_FLOAT64) body(double{});
  }
}

}  // namespace blocksparse::cuda
