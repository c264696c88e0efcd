// The 16-bit floating-point formats, as bits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace blocksparse::cuda {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

__device__ __forceinline__ BFloat16 round_to_bfloat16_in_software(float value) {
  const uint32_t bits = __float_as_uint(value);
  return {static_cast<uint16_t>(value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF)};
}

}  // namespace blocksparse::cuda
