// What the GPU's own instructions compute.
#pragma once

#include <cstdint>

namespace shim {

enum class Format { kFloat16, kBFloat16, kTf32 };

float widen_float16(uint16_t bits);
uint16_t round_to_float16(float value);
uint16_t round_to_bfloat16(float value);
uint32_t round_to_tf32(uint32_t bits);

void require_sm_80();

uint32_t ballot(uint32_t mask, bool vote, int line);
uint64_t shuffle(uint32_t mask, uint64_t value, int from_lane, int line);
void load_matrices(uint32_t* words, int count, bool transposed, const void* row, int line);
void mma(Format format, float* c, const uint32_t* a, const uint32_t* b, int line);

}  // namespace shim
