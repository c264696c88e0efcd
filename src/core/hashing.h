// What the hashes of weights share, whether the weights lie in one run of memory or scattered.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/common/parallel.h"

namespace blocksparse {

// Both halves of the 128-bit product, so that every bit of each factor reaches every bit of the result.
inline uint64_t mix(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a ^ 0x9e3779b97f4a7c15) * (b ^ 0xc2b2ae3d27d4eb4f);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Pieces have a fixed size and their hashes are added, so that the number of threads does not change the result.
template <typename HashPiece>
uint64_t sum_of_hashes(const bs_threads& threads, int64_t pieces, const HashPiece& hash_piece) {
  const int workers = std::clamp<int64_t>(pieces / 2, 1, threads.submit ? std::max(threads.count, 1) : 1);
  std::atomic<uint64_t> sum{0};
  cpu::run_tasks(&threads, workers, pieces, [&](int, int64_t piece) { sum += hash_piece(piece); });
  return sum;
}

}  // namespace blocksparse
