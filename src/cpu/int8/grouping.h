// Puts the blocks that one output has in one chunk into the kernels' groups.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "cpu/int8/kernels.h"

namespace blocksparse::cpu::int8 {

using Weights = std::array<int8_t, kQuad>;

inline uint32_t word_of(const Weights& weights) { return __builtin_bit_cast(uint32_t, weights); }

class Grouper {
 public:
  // `merges` is that of the kernels.
  explicit Grouper(bool merges) : merges_(merges) {}

  void add(Weights weights, uint16_t offset);
  // Appends the groups, and counts each kind. Returns what the output's sum must start with.
  uint32_t flush(std::vector<uint32_t>& weights, std::vector<uint16_t>& offsets, uint16_t (&counts)[kGroupKinds]);

 private:
  struct Block {
    uint64_t load;
    Weights weights;
    uint16_t offset, size;
  };
  using Blocks = std::vector<Block>;

  // A weight of up to 255 takes three blocks, and a chunk has at most as many rows as a filter has taps.
  static constexpr size_t kMostBlocks = 4096;

  const bool merges_;
  Blocks waiting_, left_, grouped_[kGroupKinds];
};

}  // namespace blocksparse::cpu::int8
