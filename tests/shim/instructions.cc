#include "shim/instructions.h"

#include <cmath>
#include <cstring>

#include "shim/counting.h"
#include "shim/device.h"
#include "shim/fragments.h"
#include "shim/threads.h"

namespace shim {
namespace {

template <typename To, typename From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// To the nearest number of so many digits, whose last digit is worth at least 2^lowest.
double round_to_digits(float value, int digits, int lowest) {
  if (!std::isfinite(value) || value == 0) return value;
  const int last = std::max(std::ilogb(value) - digits + 1, lowest);
  return std::ldexp(std::nearbyint(std::ldexp(double{value}, -last)), last);
}

void require_all_lanes(uint32_t mask) {
  if (mask != ~0u) fault("the shim has collectives only for whole warps");
}

struct Exchange {
  uint64_t value, answer;
  int from_lane;
};

void run_ballot(void* const (&lanes)[kLanes]) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= static_cast<Exchange*>(lanes[lane])->value << lane;
  for (void* lane : lanes) static_cast<Exchange*>(lane)->answer = votes;
}

void run_shuffle(void* const (&lanes)[kLanes]) {
  for (void* lane : lanes) {
    Exchange& own = *static_cast<Exchange*>(lane);
    own.answer = static_cast<Exchange*>(lanes[own.from_lane & (kLanes - 1)])->value;
  }
}

struct Load {
  uint32_t* words;
  const void* row;
};

template <int kCount, bool kTransposed>
void run_load(void* const (&lanes)[kLanes]) {
  uint16_t rows[8 * kCount][8];
  for (int row = 0; row < 8 * kCount; ++row) {
    check_shared_chunk(static_cast<Load*>(lanes[row])->row);
    std::memcpy(rows[row], static_cast<Load*>(lanes[row])->row, 16);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    uint16_t values[2 * kCount];
    for (int value = 0; value < 2 * kCount; ++value) {
      const Place place = loaded_place(kTransposed, lane, value);
      values[value] = rows[place.row][place.column];
    }
    std::memcpy(static_cast<Load*>(lanes[lane])->words, values, sizeof values);
  }
}

struct Product {
  float* c;
  const uint32_t *a, *b;
};

template <Format kFormat>
float element(const uint32_t* words, int value) {
  if (kFormat == Format::kTf32) return same_bits<float>(words[value] & ~0x1FFFu);
  const uint16_t half = words[value / 2] >> value % 2 * 16;
  return kFormat == Format::kFloat16 ? widen_float16(half) : same_bits<float>(uint32_t{half} << 16);
}

template <Format kFormat>
void run_mma(void* const (&lanes)[kLanes]) {
  constexpr int kPacked = kFormat == Format::kTf32 ? 1 : 2, kDepth = 8 * kPacked;
  double a[16][kDepth], b[kDepth][8], sums[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    for (int value = 0; value < 4 * kPacked; ++value) {
      const Place place = a_place(kPacked, lane, value);
      a[place.row][place.column] = element<kFormat>(own.a, value);
    }
    for (int value = 0; value < 2 * kPacked; ++value) {
      const Place place = b_place(kPacked, lane, value);
      b[place.row][place.column] = element<kFormat>(own.b, value);
    }
  }
  for (int row = 0; row < 16; ++row) {
    double own[8] = {};
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < 8; ++column) own[column] += a[row][k] * b[k][column];
    }
    std::memcpy(sums[row], own, sizeof own);
  }
  if (is_planted(PlantedFault::kWrongValues)) sums[0][0] += 0.25;
  for (int lane = 0; lane < kLanes; ++lane) {
    float* c = static_cast<Product*>(lanes[lane])->c;
    for (int value = 0; value < 4; ++value) {
      // Tensor cores truncate. Doing the same keeps the tests' bounds honest for a real GPU.
      const Place place = c_place(lane, value);
      c[value] = same_bits<double>(same_bits<uint64_t>(c[value] + sums[place.row][place.column]) >> 29 << 29);
    }
  }
}

}  // namespace

float widen_float16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits} >> 15 << 31, rest = bits & 0x7FFF;
  if (rest < 0x400) return same_bits<float>(sign | same_bits<uint32_t>(rest * 0x1p-24f));
  return same_bits<float>(sign | ((rest << 13) + ((rest < 0x7C00 ? 112 : 224) << 23)));
}

uint16_t round_to_float16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const float size = round_to_digits(std::abs(value), 11, -24);
  const uint16_t sign = std::signbit(value) << 15;
  if (size > 65504) return sign | 0x7C00;
  return sign | (size < 0x1p-14f ? uint32_t(size * 0x1p24f) : (same_bits<uint32_t>(size) >> 13) - (112 << 10));
}

uint16_t round_to_bfloat16(float value) {
  return std::isnan(value) ? 0x7FFF : same_bits<uint32_t>(float(round_to_digits(value, 8, -133))) >> 16;
}

uint32_t round_to_tf32(uint32_t bits) {
  return (std::isfinite(same_bits<float>(bits)) ? bits + 0x1000 : bits) & ~0x1FFFu;
}

void require_sm_80() {
  if (settings.architecture < 80) fault("an instruction needs sm_80");
}

uint32_t ballot(uint32_t mask, bool vote, int line) {
  require_all_lanes(mask);
  Exchange own{vote, 0, 0};
  meet_warp(run_ballot, &own, line);
  return own.answer;
}

uint64_t shuffle(uint32_t mask, uint64_t value, int from_lane, int line) {
  require_all_lanes(mask);
  if (settings.counting) record(Access::kShuffle);
  Exchange own{value, 0, from_lane};
  meet_warp(run_shuffle, &own, line);
  return own.answer;
}

void load_matrices(uint32_t* words, int count, bool transposed, const void* row, int line) {
  require_sm_80();
  if (settings.counting) return record(Access::kSharedLoad, 16, int(threadIdx.x % kLanes) < 8 * count ? row : nullptr);
  constexpr Collective kLoads[2][2] = {{run_load<2, false>, run_load<2, true>},
                                       {run_load<4, false>, run_load<4, true>}};
  Load own{words, row};
  meet_warp(kLoads[count == 4][transposed], &own, line);
}

void mma(Format format, float* c, const uint32_t* a, const uint32_t* b, int line) {
  require_sm_80();
  if (settings.counting) return record(Access::kProduct);
  constexpr Collective kProducts[] = {run_mma<Format::kFloat16>, run_mma<Format::kBFloat16>, run_mma<Format::kTf32>};
  Product own{c, a, b};
  meet_warp(kProducts[static_cast<int>(format)], &own, line);
}

}  // namespace shim
