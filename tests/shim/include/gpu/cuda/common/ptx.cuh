// The host's twin of src/gpu/cuda/common/ptx.cuh, which it hides by coming first on the include path.
#pragma once

#include "gpu/cuda/common/formats.cuh"
#include "shim/counting.h"
#include "shim/device.h"

namespace blocksparse::cuda {

inline char* dynamic_shared() { return shim::shared_memory(); }

inline float widen(Float16 value) { return shim::widen_float16(value.bits); }

inline Float16 round_to_float16(float value) { return {shim::round_to_float16(value)}; }

inline BFloat16 round_to_bfloat16(float value) {
  if (shim::settings.architecture < 80) return round_to_bfloat16_in_software(value);
  return {shim::round_to_bfloat16(value)};
}

template <typename Element>
uint32_t narrow_pair(float low, float high) {
  return std::is_same_v<Element, Float16> ? round_to_float16(low).bits | uint32_t{round_to_float16(high).bits} << 16
                                          : round_to_bfloat16(low).bits | uint32_t{round_to_bfloat16(high).bits} << 16;
}

template <typename T>
T load_global(const T* address, bool is_wanted = true) {
  if (shim::settings.counting) shim::record(shim::Access::kLoad, sizeof(T), is_wanted ? address : nullptr);
  return is_wanted ? *address : T{};
}

template <typename T>
void store_global(T* address, const T& value, bool is_wanted = true) {
  if (shim::settings.counting) shim::record(shim::Access::kStore, sizeof(T), is_wanted ? address : nullptr);
  if (is_wanted) *address = value;
}

template <typename T>
T load_shared(const T* address) {
  if (shim::settings.counting) shim::record(shim::Access::kSharedLoad, sizeof(T), address);
  return *address;
}

inline void count_round(int line = __builtin_LINE()) {
  if (shim::settings.counting) shim::start_round(line);
}

inline float fast_exp2(float x) { return __builtin_exp2f(x); }

inline float fast_reciprocal(float x) { return 1 / x; }

using shim::require_sm_80;

inline uint32_t round_to_tf32(uint32_t bits) {
  require_sm_80();
  return shim::round_to_tf32(bits);
}

inline void copy_async(void* shared, const void* global, bool is_real) {
  require_sm_80();
  if (reinterpret_cast<uintptr_t>(global) % 16) shim::fault("the source of a copy is misaligned");
  const uint4 bytes = is_real ? *static_cast<const uint4*>(global) : uint4{};
  shim::start_copy(shared, &bytes);
}

inline void wait_for_copies() {
  require_sm_80();
  shim::finish_copies(shim::unfinished_copies());
}

inline void load_matrices(uint32_t (&m)[4], const void* row, int line = __builtin_LINE()) {
  shim::load_matrices(m, 4, false, row, line);
}

template <int kCount>
void load_matrices_transposed(uint32_t (&m)[kCount], const void* row, int line = __builtin_LINE()) {
  static_assert(kCount == 2 || kCount == 4);
  shim::load_matrices(m, kCount, true, row, line);
}

template <typename Element>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
  const uint32_t b[] = {b0, b1};
  const shim::Format format = std::is_same_v<Element, Float16>    ? shim::Format::kFloat16
                              : std::is_same_v<Element, BFloat16> ? shim::Format::kBFloat16
                                                                  : shim::Format::kTf32;
  shim::mma(format, c, a, b, line);
}

}  // namespace blocksparse::cuda
