// Every instruction that C++ cannot express, behind a name. tests/shim has a twin of this file for the host.
#pragma once

#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "gpu/cuda/common/formats.cuh"

namespace blocksparse::cuda {

// Aligned to 16 bytes.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

__device__ __forceinline__ float widen(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ __forceinline__ Float16 round_to_float16(float value) {
  Float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
}

__device__ __forceinline__ BFloat16 round_to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  BFloat16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
#else
  return round_to_bfloat16_in_software(value);
#endif
}

// Two 16-bit elements in a word, each rounded to nearest.
template <typename Element>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  constexpr bool kIsFloat16 = std::is_same_v<Element, Float16>;
#if __CUDA_ARCH__ >= 800
  uint32_t word;
  if constexpr (kIsFloat16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  if constexpr (!kIsFloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return kIsFloat16 ? round_to_float16(low).bits | uint32_t{round_to_float16(high).bits} << 16
                    : round_to_bfloat16(low).bits | uint32_t{round_to_bfloat16(high).bits} << 16;
#endif
}

// Plain accesses, with names so that the shim can count them for `make gpu-floors`. All the lanes of
// a warp make each call. One that does not want it reads zeros, or writes nothing.
template <typename T>
__device__ __forceinline__ T load_global(const T* address, bool is_wanted = true) {
  using Bits = std::tuple_element_t<(alignof(T) > 2) + (alignof(T) > 4) + (alignof(T) > 8),
                                    std::tuple<uint16_t, uint32_t, uint2, uint4>>;
  Bits bits[sizeof(T) / sizeof(Bits)];
  for (Bits& part : bits) part = is_wanted ? __ldg(reinterpret_cast<const Bits*>(address) + (&part - bits)) : Bits{};
  T value;
  memcpy(&value, bits, sizeof value);
  return value;
}

template <typename T>
__device__ __forceinline__ void store_global(T* address, const T& value, bool is_wanted = true) {
  if (is_wanted) *address = value;
}

template <typename T>
__device__ __forceinline__ T load_shared(const T* address) {
  return *address;
}

// Tells the shim that a round of a main loop starts.
__device__ __forceinline__ void count_round() {}

// Within 2 ulp and 1 ulp. Both flush subnormal numbers to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The rest needs sm_80. It compiles to a trap for sm_75, where the choice of kernel never leads to it.
#if __CUDA_ARCH__ >= 800
#define BS_AMPERE_ASM(text, ...) asm volatile(text __VA_ARGS__)
#else
#define BS_AMPERE_ASM(text, ...) asm volatile("trap;" __VA_ARGS__)
#endif

// Starts a kernel that needs sm_80, so that the compiler spends no time on the rest of it for sm_75.
__device__ __forceinline__ void require_sm_80() {
#if __CUDA_ARCH__ < 800
  __trap();
  __builtin_unreachable();
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// To nearest, ties away from zero.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
  BS_AMPERE_ASM("cvt.rna.tf32.f32 %0, %1;", : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}

// Starts to copy 16 aligned bytes, or to write zeros without reading if `is_real` is false.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool is_real) {
  const uint32_t to = shared_address(shared), flag = is_real;
  const size_t from = __cvta_generic_to_global(global);
  BS_AMPERE_ASM("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }",
                : /* no results */ : "r"(to), "l"(from), "r"(flag) : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() { BS_AMPERE_ASM("cp.async.wait_all;", : : : "memory"); }

// Lane 8 * i + r names row r of 8x8 matrix i, of 16-bit elements. Lane l gets elements 2 * (l % 4) and the next of
// row l / 4 of each matrix, or of its transpose.
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], const void* row) {
  BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];", : "=r"(m[0]), "=r"(m[1]),
                "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&m)[2], const void* row) {
  BS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];", : "=r"(m[0]),
                "=r"(m[1]) : "r"(shared_address(row)) : "memory");
}

// c (16x8) += a (16xK) * b (Kx8), where K is 16 for 16-bit elements and 8 for float, which is read as tf32.
template <typename Element>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BS_MMA(shape, type) \
  BS_AMPERE_ASM("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                               \
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};",                            \
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                              \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, Float16>) BS_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<Element, BFloat16>) BS_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<Element, float>) BS_MMA("m16n8k8", "tf32");
#undef BS_MMA
}

}  // namespace blocksparse::cuda
