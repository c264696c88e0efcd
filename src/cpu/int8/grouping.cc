#include "cpu/int8/grouping.h"

#include <algorithm>

#include "core/error.h"

namespace blocksparse::cpu::int8 {
namespace {

// AVX2 adds the products of a block's first two weights in one signed 16-bit lane, and of its last two in another. With
// pixels of up to 255, a lane is safe while its positive weights add up to at most 128, and its negative ones to at
// least -128. A *load* holds those four totals, in 16 bits each.
using Load = uint64_t;
constexpr int kMostInLane = 128;

Load load_of(const Weights& weights) {
  Load load = 0;
  for (int i = 0; i < kQuad; ++i) load += Load(std::abs(weights[i])) << (i / 2 * 32 + (weights[i] < 0) * 16);
  return load;
}

bool is_within(Load load, int most) { return !((load + 0x0001000100010001 * (0x7FFF - most)) & 0x8000800080008000); }

bool is_safe(Load load) { return is_within(load, kMostInLane); }

// Centred pixels are at most 128 in size, whatever the weight's sign, so a lane's two totals share one limit.
bool is_safe_if_centred(Load load) { return is_within((load + (load >> 16)) & 0x0000FFFF0000FFFF, 2 * kMostInLane); }

int largest_in(Load load) {
  return std::max({uint16_t(load), uint16_t(load >> 16), uint16_t(load >> 32), uint16_t(load >> 48)});
}

// Moves the blocks into `grouped`, kSize at a time, and those that find no group into `left`. Each of a group's blocks
// is the first that still fits.
template <int kSize, typename Blocks, typename Fits>
void take_groups(Blocks& blocks, Blocks& grouped, Blocks& left, Fits fits) {
  constexpr Load kTaken = 0x1000100010001000;  // which fits nowhere
  left.clear();
  for (auto first = blocks.begin(); first != blocks.end(); ++first) {
    if (first->load == kTaken) continue;
    typename Blocks::iterator members[kSize] = {first};
    Load load = first->load;
    int count = 1;
    for (auto next = fits(load) ? first + 1 : blocks.end(); next != blocks.end() && count < kSize; ++next) {
      if (fits(load + next->load)) load += next->load, members[count++] = next;
    }
    if (count < kSize) {
      left.push_back(*first);
      continue;
    }
    for (const auto member : members) grouped.push_back(*member), member->load = kTaken;
  }
  blocks.swap(left);
}

}  // namespace

void Grouper::add(Weights weights, uint16_t offset) {
  const Load load = merges_ ? load_of(weights) : 0;
  waiting_.push_back({load, weights, offset, uint16_t(largest_in(load))});
}

uint32_t Grouper::flush(std::vector<uint32_t>& weights, std::vector<uint16_t>& offsets,
                        uint16_t (&counts)[kGroupKinds]) {
  require(waiting_.size() <= kMostBlocks, "an int8 output lists the same blocks too often");
  if (merges_) std::sort(waiting_.begin(), waiting_.end(), [](auto& a, auto& b) { return a.size > b.size; });
  take_groups<4>(waiting_, grouped_[kFour], left_, [](Load load) { return is_safe(load); });
  take_groups<2>(waiting_, grouped_[kPair], left_, [](Load load) { return is_safe(load); });
  if (merges_) take_groups<2>(waiting_, grouped_[kLargePair], left_, is_safe_if_centred);
  grouped_[kSingle].swap(waiting_);

  uint32_t start = 0;
  for (int kind = 0; kind < kGroupKinds; ++kind) {
    const size_t size = kGroupBlocks[kind];
    const bool is_centred = merges_ && kind >= kLargePair;
    Blocks& blocks = grouped_[kind];
    counts[kind] = blocks.size() / size;
    for (size_t i = 0; i < blocks.size(); ++i) {
      offsets.push_back(blocks[i].offset);
      if (!is_centred) {
        weights.push_back(word_of(blocks[i].weights));
        continue;
      }
      if (i % size == 0) weights.resize(weights.size() + 2 * size);
      uint32_t* sizes = &weights.back() + 1 - 2 * size + i % size;
      for (int lane = 0; lane < kQuad; ++lane) {
        // As a signed byte, x ^ 0x80 is x - 128, and x ^ 0x7F is 127 - x.
        const int weight = blocks[i].weights[lane];
        sizes[0] |= uint32_t(std::abs(weight)) << 8 * lane;
        sizes[size] |= (weight < 0 ? 0x7Fu : 0x80u) << 8 * lane;
        start += weight * (weight < 0 ? 127 : 128);
      }
    }
    blocks.clear();
  }
  return start;
}

}  // namespace blocksparse::cpu::int8
