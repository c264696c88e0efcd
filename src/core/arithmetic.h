// Integer division that rounds the stated way. Divisors are positive.
#pragma once

#include <cstdint>

namespace blocksparse {

constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int bit_length(int64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

}  // namespace blocksparse
