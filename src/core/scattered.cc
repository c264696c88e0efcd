// Notices changes to a filter that lies scattered over a larger array, without reading the rest of that array.
#include <algorithm>
#include <cstring>

#include "blocksparse_scattered.h"
#include "core/error.h"
#include "core/hashing.h"

namespace blocksparse {
namespace {

constexpr int64_t kPieceLines = 1024;
// The processor cannot guess the next line, as it does in one run of memory.
constexpr int64_t kLinesAhead = 24;
constexpr int kChains = BS_LINE_BYTES / 16;

uint64_t hash_piece(const bs_scattered& filter, int64_t piece) {
  const char* array = static_cast<const char*>(filter.array);
  const auto start_of = [&](int64_t index) {
    return std::min(int64_t{filter.lines[index]} * BS_LINE_BYTES, filter.array_bytes);
  };
  uint64_t chains[kChains];
  for (int chain = 0; chain < kChains; ++chain) chains[chain] = mix(piece, chain);
  const auto absorb = [&](const char* line) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      uint64_t words[2];
      std::memcpy(words, line + chain * sizeof words, sizeof words);
      chains[chain] = mix(words[0], words[1] ^ chains[chain]);
    }
  };
  const int64_t end = std::min((piece + 1) * kPieceLines, filter.line_count);
  for (int64_t index = piece * kPieceLines; index < end; ++index) {
    __builtin_prefetch(array + start_of(std::min(index + kLinesAhead, filter.line_count - 1)));
    const int64_t start = start_of(index), left = filter.array_bytes - start;
    if (left >= BS_LINE_BYTES) {
      absorb(array + start);
    } else {
      char last[BS_LINE_BYTES] = {};
      std::memcpy(last, array + start, left);
      absorb(last);
    }
  }
  return mix(mix(chains[0], chains[1]), mix(chains[2], chains[3]));
}

}  // namespace
}  // namespace blocksparse

using namespace blocksparse;

bs_status bs_hash_scattered(const bs_scattered* filter, const bs_threads* threads, uint64_t* hash) {
  return guarded([&] {
    require(filter && threads && hash, "filter, threads or hash is null");
    require(filter->array && filter->lines, "the array or its list of lines is null");
    require(filter->array_bytes >= 0 && filter->line_count >= 0, "a size is negative");
    const int64_t pieces = filter->line_count / kPieceLines + 1;
    *hash = sum_of_hashes(*threads, pieces, [&](int64_t piece) { return hash_piece(*filter, piece); });
  });
}
