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
  const int taps_in_step = kernels.pairs_taps ? 2 : 1;
  const int64_t quad_words = kQuad * ceil_div(tables.taps, taps_in_step);
  packing.weights.resize(packing.out_quads * quad_words);
  for (Visit& visit : packing.visits) visit.first_block = visit.quad * quad_words;
  for (int32_t channel = 0; channel < tables.out_channels(); ++channel) {
    const auto [first, count] = tables.rows[channel];
    for (int64_t block = first; block < first + count; ++block) {
      const int tap = tables.feeds[block].tap, lane = channel % kQuad;
      const int8_t weight = blocks[kQuad * block + lane];
      packing.weights[channel / kQuad * quad_words + tap / taps_in_step * kQuad + lane] |=
          kernels.pairs_taps ? uint32_t{uint16_t(weight)} << tap % 2 * 16 : uint32_t{uint8_t(weight)} << 8 * lane;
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

void pack_stem(const Tables& tables, const int8_t* blocks, const Kernels& kernels, Packing& packing) {
  packing.is_by_quad = false, packing.shares_rows = true;
  packing.visits.clear();
  Grouper grouper(kernels.merges);
  for (int32_t output = 0; output < tables.out_channels(); ++output) {
    if (output % kQuad == 0)
      packing.visits.push_back({output / kQuad, true, true, {}, int64_t(packing.weights.size())});
    std::vector<Weights> by_tap(tables.taps);
    const auto [first, count] = tables.rows[output];
    for (int64_t block = first; block < first + count; ++block)
      by_tap[tables.feeds[block].tap] = block_at(blocks, block);
    for (int32_t tap = 0; tap < tables.taps; ++tap) {
      if (tap % kQuad == 3) continue;
      if ((tap | 3) < tables.taps) by_tap[tap][3] = by_tap[tap | 3][tap % kQuad];
      grouper.add(by_tap[tap], tap * kernels.row_bytes / kOffsetUnit);
    }
    packing.starts[output] =
        grouper.flush(packing.weights, packing.offsets, packing.visits.back().groups[output % kQuad]);
  }
  packing.first_visits = {0, int64_t(packing.visits.size())};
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

  packing.is_by_quad = false;
  packing.visits.clear(), packing.first_visits = {0};
  packing.weights.reserve(tables.feeds.size() * 9 / 8), packing.offsets.reserve(tables.feeds.size() * 9 / 8);
  std::vector<Tables::Row> left = tables.rows;
  Grouper grouper(kernels.merges);
  for (int32_t chunk = 0; chunk < int32_t(visitors.size()); ++chunk) {
    const int32_t first_quad = chunk * packing.chunk_quads;
    for (const int32_t quad : visitors[chunk]) {
      Visit visit{quad, spans[quad].first == chunk, spans[quad].second == chunk, {}, int64_t(packing.weights.size())};
      for (int32_t output = kQuad * quad; output < std::min(kQuad * (quad + 1), tables.out_channels()); ++output) {
        auto& [block, count] = left[output];
        for (; count > 0 && tables.feeds[block].quad < first_quad + packing.chunk_quads; ++block, --count) {
          const int32_t row = (tables.feeds[block].quad - first_quad) * tables.taps + tables.feeds[block].tap;
          grouper.add(block_at(blocks, block), row * kernels.row_bytes / kOffsetUnit);
        }
        packing.starts[output] += grouper.flush(packing.weights, packing.offsets, visit.groups[output % kQuad]);
      }
      packing.visits.push_back(visit);
    }
    packing.first_visits.push_back(packing.visits.size());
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
    visits.push_back({quad, true, true, {}, 0});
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
