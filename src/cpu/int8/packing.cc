#include "cpu/int8/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "cpu/int8/grouping.h"

namespace blocksparse::cpu::int8 {
namespace {

constexpr int32_t kChunkRows = 80;  // which leaves a quarter of a 32 KB cache for the weights, sums and results

Weights block_at(const int8_t* blocks, int64_t block) {
  Weights weights;
  std::memcpy(weights.data(), blocks + kQuad * block, kQuad);
  return weights;
}

// Whether each channel reads itself alone, with one block for a tap.
bool is_depthwise(const Tables& tables, const int8_t* blocks) {
  if (tables.in_channels != tables.out_channels()) return false;
  for (int32_t channel = 0; channel < tables.in_channels; ++channel) {
    const auto [first, count] = tables.rows[channel];
    for (int64_t block = first; block < first + count; ++block) {
      Weights others = block_at(blocks, block);
      others[channel % kQuad] = 0;
      const bool is_new_tap = block == first || tables.feeds[block].tap > tables.feeds[block - 1].tap;
      if (tables.feeds[block].quad != channel / kQuad || word_of(others) || !is_new_tap) return false;
    }
  }
  return true;
}

void pack_depthwise(const Tables& tables, const int8_t* blocks, const Kernels& kernels, Packing& packing) {
  const int taps_in_step = kernels.has_dot ? 1 : 2;
  const int64_t quad_words = kQuad * ceil_div(tables.taps, taps_in_step);
  packing.weights.resize(packing.out_quads * quad_words);
  for (Visit& visit : packing.visits) visit.first_weight = visit.quad * quad_words;
  for (int32_t channel = 0; channel < tables.out_channels(); ++channel) {
    const auto [first, count] = tables.rows[channel];
    for (int64_t block = first; block < first + count; ++block) {
      const int tap = tables.feeds[block].tap, lane = channel % kQuad;
      const int8_t weight = blocks[kQuad * block + lane];
      packing.weights[channel / kQuad * quad_words + tap / taps_in_step * kQuad + lane] |=
          !kernels.has_dot ? uint32_t{uint16_t(weight)} << tap % 2 * 16 : uint32_t{uint8_t(weight)} << 8 * lane;
    }
  }
}

// Whether it has three channels, and each output has nearly all taps, once each, as a network's first layer does.
bool is_dense_stem(const Tables& tables) {
  if (tables.in_channels != 3 || tables.taps < kQuad) return false;
  return std::all_of(tables.rows.begin(), tables.rows.end(), [&](const Tables::Row& row) {
    const auto first = tables.feeds.begin() + row.first_block, end = first + row.block_count;
    const auto repeats = [](const auto& a, const auto& b) { return a.tap >= b.tap; };
    return 8 * row.block_count >= 7 * tables.taps && std::adjacent_find(first, end, repeats) == end;
  });
}

// Collects the blocks of one visit at a time.
class VisitWriter {
 public:
  VisitWriter(const Kernels& kernels, Packing& packing)
      : kernels_(kernels), packing_(packing), grouper_(kernels.merges), uses_(packing.chunk_quads * packing.taps) {
    packing.is_by_quad = false;
    packing.visits.clear(), packing.first_visits = {0};
  }

  void add(int32_t output, int32_t row, Weights weights) { blocks_[output % kQuad].push_back({row, weights}); }

  void end_visit(int32_t quad, bool is_first, bool is_last) {
    Visit visit{quad, is_first, is_last, {}, 0, int64_t(packing_.weights.size()), int64_t(packing_.offsets.size())};
    if (kernels_.has_dot) visit.common_feeds = write_common_feeds();
    for (int channel = 0; channel < kQuad && !visit.common_feeds; ++channel) {
      for (const auto& [row, weights] : blocks_[channel]) grouper_.add(weights, offset_of(row));
      packing_.starts[kQuad * quad + channel] +=
          grouper_.flush(packing_.weights, packing_.offsets, visit.groups[channel]);
    }
    for (auto& own : blocks_) own.clear();
    packing_.visits.push_back(visit);
  }

  void end_chunk() { packing_.first_visits.push_back(packing_.visits.size()); }

 private:
  uint16_t offset_of(int32_t row) const { return row * kernels_.row_bytes / kOffsetUnit; }

  // None unless blocks would fill three quarters of their places.
  int write_common_feeds() {
    std::fill(uses_.begin(), uses_.end(), Use{});
    int feeds = 0, count = 0;
    for (int channel = 0; channel < kQuad; ++channel) {
      for (const auto& [row, weights] : blocks_[channel]) {
        if (uses_[row].channels >> channel & 1) return 0;  // a weight beyond 8 bits
        feeds += !uses_[row].channels, ++count;
        uses_[row].channels |= 1 << channel, uses_[row].words[channel] = word_of(weights);
      }
    }
    if (count < 3 * feeds) return 0;
    for (size_t row = 0; row < uses_.size(); ++row) {
      if (!uses_[row].channels) continue;
      packing_.weights.insert(packing_.weights.end(), uses_[row].words, uses_[row].words + kQuad);
      packing_.offsets.push_back(offset_of(row));
    }
    return feeds;
  }

  struct Use {
    uint32_t channels, words[kQuad];
  };

  const Kernels& kernels_;
  Packing& packing_;
  Grouper grouper_;
  std::vector<Use> uses_;  // of each row
  std::vector<std::pair<int32_t, Weights>> blocks_[kQuad];
};

void pack_stem(const Tables& tables, const int8_t* blocks, const Kernels& kernels, Packing& packing) {
  packing.shares_rows = true;
  VisitWriter writer(kernels, packing);
  for (int32_t output = 0; output < tables.out_channels(); ++output) {
    std::vector<Weights> by_tap(tables.taps);
    const auto [first, count] = tables.rows[output];
    for (int64_t i = first; i < first + count; ++i) by_tap[tables.feeds[i].tap] = block_at(blocks, i);
    for (int32_t tap = 0; tap < tables.taps; ++tap) {
      if (tap % kQuad == 3) continue;
      if ((tap | 3) < tables.taps) by_tap[tap][3] = by_tap[tap | 3][tap % kQuad];
      writer.add(output, tap, by_tap[tap]);
    }
    if (output % kQuad == 3 || output + 1 == tables.out_channels()) writer.end_visit(output / kQuad, true, true);
  }
  writer.end_chunk();
}

void pack_blocks(const Tables& tables, const int8_t* blocks, const Kernels& kernels, Packing& packing) {
  // The chunks that each quad of outputs has blocks in. One that has none still needs its bias.
  std::vector<std::vector<int32_t>> visitors(packing.chunk_count());
  std::vector<std::pair<int32_t, int32_t>> spans;
  for (int32_t quad = 0; quad < packing.out_quads; ++quad) {
    auto& [first, last] = spans.emplace_back(INT32_MAX, 0);
    for (int32_t output = kQuad * quad; output < std::min(kQuad * (quad + 1), tables.out_channels()); ++output) {
      const Tables::Row row = tables.rows[output];
      for (int64_t block = row.first_block; block < row.first_block + row.block_count; ++block) {
        const int32_t chunk = tables.feeds[block].quad / packing.chunk_quads;
        if (visitors[chunk].empty() || visitors[chunk].back() != quad) visitors[chunk].push_back(quad);
        first = std::min(first, chunk), last = std::max(last, chunk);
      }
    }
    if (first > last) visitors[first = 0].push_back(quad);
    packing.has_partial_sums |= first < last;
  }

  packing.weights.reserve(tables.feeds.size() * 9 / 8), packing.offsets.reserve(tables.feeds.size());
  std::vector<Tables::Row> left = tables.rows;
  VisitWriter writer(kernels, packing);
  for (int32_t chunk = 0; chunk < int32_t(visitors.size()); ++chunk) {
    const int32_t first_quad = chunk * packing.chunk_quads;
    for (const int32_t quad : visitors[chunk]) {
      for (int32_t output = kQuad * quad; output < std::min(kQuad * (quad + 1), tables.out_channels()); ++output) {
        auto& [block, count] = left[output];
        for (; count > 0 && tables.feeds[block].quad < first_quad + packing.chunk_quads; ++block, --count) {
          const int32_t row = (tables.feeds[block].quad - first_quad) * tables.taps + tables.feeds[block].tap;
          writer.add(output, row, block_at(blocks, block));
        }
      }
      writer.end_visit(quad, spans[quad].first == chunk, spans[quad].second == chunk);
    }
    writer.end_chunk();
  }
}

}  // namespace

Schedule::Schedule(int32_t quads, int32_t tap_count)
    : in_quads(quads),
      out_quads(quads),
      taps(tap_count),
      chunk_quads(ceil_div(quads, ceil_div(quads, std::max(kChunkRows / taps, 1)))) {
  for (int32_t quad = 0; quad < quads; ++quad) {
    if (quad % chunk_quads == 0) first_visits.push_back(quad);
    visits.push_back({quad, true, true, {}, 0, 0, 0});
  }
  first_visits.push_back(quads);
}

Packing::Packing(const Tables& tables, const int8_t* blocks, const Kernels& kernels)
    : Schedule(tables.in_quads(), tables.taps), totals(kQuad * tables.out_quads()), starts(totals.size()) {
  out_quads = tables.out_quads();
  const int32_t spare = kQuad * in_quads - tables.in_channels;
  for (int32_t output = 0; output < tables.out_channels(); ++output) {
    const auto [first, count] = tables.rows[output];
    int64_t total = 0, size = 0;
    for (int64_t block = first; block < first + count; ++block) {
      const Weights own = block_at(blocks, block);
      for (const int8_t weight : own) total += weight, size += std::abs(weight);
      require(!spare || tables.feeds[block].quad + 1 < in_quads || !(word_of(own) >> 8 * (kQuad - spare)), "block ",
              block, " has weights for channels that the input lacks");
    }
    require(255 * size <= INT32_MAX, "the sizes of output ", output, "'s weights add up to ", size,
            ", so its sum could pass 32 bits");
    totals[output] = total;
  }
  const auto pack = is_depthwise(tables, blocks) ? pack_depthwise : is_dense_stem(tables) ? pack_stem : pack_blocks;
  pack(tables, blocks, kernels, *this);
}

}  // namespace blocksparse::cpu::int8
