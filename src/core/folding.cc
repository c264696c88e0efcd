#include "core/folding.h"

#include <algorithm>
#include <cstring>

namespace blocksparse {
namespace {

template <typename To, typename From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

double widen_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                     : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

double read(const void* vector, int32_t dtype, int32_t index) {
  if (dtype == BS_FLOAT64) return static_cast<const double*>(vector)[index];
  if (dtype == BS_FLOAT32) return static_cast<const float*>(vector)[index];
  const uint16_t bits = static_cast<const uint16_t*>(vector)[index];
  return dtype == BS_FLOAT16 ? widen_float16(bits) : bits_as<float>(uint32_t{bits} << 16);
}

// To the nearest, and ties to even.
uint32_t drop_bits(uint32_t bits, int count) { return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count; }

uint16_t round_to_bfloat16(float value) { return std::isnan(value) ? 0x7fc0 : drop_bits(bits_as<uint32_t>(value), 16); }

uint16_t round_to_float16(float value) {
  constexpr uint32_t kInfinity = 0x7c00, kNan = 0x7e00, kExponentGap = (127 - 15) << 23;
  const uint32_t sign = bits_as<uint32_t>(value) >> 31 << 15;
  const float size = std::fabs(value);
  if (std::isnan(value)) return kNan;
  if (size < 0x1p-14f) return sign | std::lrint(size * 0x1p24f);  // subnormals count steps of 2^-24
  return sign | std::min(drop_bits(bits_as<uint32_t>(size) - kExponentGap, 13), kInfinity);
}

}  // namespace

void fold_on_host(const Folding& job) {
  for (int32_t channel = 0; channel < job.channels; ++channel) {
    double values[BS_VECTOR_COUNT];
    for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
      const void* given = job.vectors[vector];
      values[vector] = given ? read(given, job.vector_dtypes[vector], channel) : neutral_value(vector);
    }
    fold_channel(job, channel, values);
  }
}

void round_on_host(const Rounding& job) {
  std::transform(job.filter, job.filter + job.count, static_cast<uint16_t*>(job.rounded),
                 job.dtype == BS_FLOAT16 ? round_to_float16 : round_to_bfloat16);
}

}  // namespace blocksparse
