// Compiled once for each of the int8 instruction sets. As in any folder of kernels, all has internal linkage.
#include "cpu/int8/kernels.h"

#include "cpu/int8/isa/rescale.h"

namespace blocksparse::cpu::int8 {
namespace {

// The spare vector takes what a run writes past its end, and keeps rows from sharing their sets in the cache.
constexpr int kRowBytes = 4 * kTilePixels + kVectorBytes;
constexpr int kQuadSums = kQuad * kTilePixels;
constexpr int kMostVectors = smaller(kTileVectors, kRegisters > 16 ? 16 : 8);  // of sums, in registers
constexpr int kMostCommonVectors = kRegisters > 16 ? 4 : 3;                    // for each of four outputs
constexpr uint32_t kFlip = kBias * 0x01010101u;

template <int kStride>
BS_INLINE void copy_run(const Gather& job, const Run& run) {
  const int64_t plane_pixels = job.plane_pixels, quad_bytes = job.quad_bytes;
  const int32_t quads = job.quads, count = run.count;
  const uint32_t* plane = job.planes + run.pixel;
  char* row = job.rows + 4 * run.place;
  for (int32_t quad = 0; quad < quads; ++quad, plane += plane_pixels, row += quad_bytes) {
    for (int32_t pixel = 0; pixel < count; pixel += kPixels) {
      Words words = load_bytes<Words>(plane + kStride * pixel);
      if (kStride == 2) words = shuffle<Unzip<0>>(words, load_bytes<Words>(plane + 2 * pixel + kPixels));
      store_bytes(row + 4 * pixel, words ^ kFlip);
    }
  }
}

void gather(const Gather& job) {
  const int64_t plane_pixels = job.plane_pixels, quad_bytes = job.quad_bytes, stride = job.stride;
  const int32_t quads = job.quads;
  for (const Run* run = job.runs; run != job.runs_end; ++run) {
    const int64_t whole_vectors = (run->count + kPixels - 1) / kPixels * kPixels;
    if (stride <= 2 && run->pixel + stride * whole_vectors <= job.readable_pixels) {
      stride == 1 ? copy_run<1>(job, *run) : copy_run<2>(job, *run);
      continue;
    }
    for (int32_t quad = 0; quad < quads; ++quad) {
      const uint32_t* from = job.planes + quad * plane_pixels + run->pixel;
      char* to = job.rows + quad * quad_bytes + 4 * run->place;
      for (int32_t pixel = 0, count = run->count; pixel < count; ++pixel) {
        store_bytes(to + 4 * pixel, load_bytes<uint32_t>(from + pixel * stride) ^ kFlip);
      }
    }
  }
  const uint32_t padding = job.padding ^ kFlip;
  for (const Run* fill = job.fills; fill != job.fills_end; ++fill) {
    char *to = job.rows + 4 * fill->place, *end = to + 4 * fill->count;
    for (; end - to >= kVectorBytes; to += kVectorBytes) {
      for (int32_t quad = 0; quad < quads; ++quad) store_bytes(to + quad * quad_bytes, all(padding));
    }
    for (; to != end; to += 4) {
      for (int32_t quad = 0; quad < quads; ++quad) store_bytes(to + quad * quad_bytes, padding);
    }
  }
}

void share_rows(char* rows, int32_t taps, int32_t pixels) {
  for (int32_t tap = 0; tap + kQuad <= taps; tap += kQuad) {
    for (char *at = rows + tap * kRowBytes, *end = at + 4 * pixels; at < end; at += kVectorBytes) {
      const Words guest = load_bytes<Words>(at + 3 * kRowBytes);
      BS_UNROLL for (int channel = 0; channel < 3; ++channel) {
        const Words own = load_bytes<Words>(at + channel * kRowBytes);
        store_bytes(at + channel * kRowBytes, (own & 0x00FFFFFF) | (guest << (24 - 8 * channel) & 0xFF000000));
      }
    }
  }
}

BS_INLINE void fetch_results(const Tile& tile, int32_t quad, int32_t place, int32_t pixels) {
  const int64_t first = quad * tile.plane_pixels + tile.first_pixel + place;
  for (int32_t pixel = 0; pixel < pixels; pixel += 16) {
    prefetch<true>(tile.result, first + pixel);
    if (tile.residual) prefetch<false>(tile.residual, first + pixel);
  }
}

// Fetches what a later quad will write and add, and a share of what the next tile will gather. Tensors take turns in
// the same memory, so those lines are often in another core's cache. Nothing is fetched from another thread's tiles.
BS_INLINE void fetch_ahead(const Tile& tile, const Visit& visit, Lookahead& ahead) {
  constexpr int32_t kQuadsAhead = 4;
  if (visit.is_last && tile.result) {
    const bool is_start = visit.quad == tile.first_quad && !tile.follows_tile;
    const int32_t later = visit.quad + kQuadsAhead;
    for (int32_t quad = is_start ? visit.quad : later; quad < smaller(later + 1, tile.end_quad); ++quad) {
      fetch_results(tile, quad, 0, tile.pixels);
    }
    if (visit.quad < tile.first_quad + kQuadsAhead) fetch_results(tile, visit.quad, tile.pixels, tile.next_pixels);
  }
  for (int32_t count = smaller(ahead.planes, ahead.planes_in_visit); count > 0; --count, --ahead.planes) {
    for (int32_t line = 0; line < ahead.lines; ++line) {
      prefetch<false>(ahead.start, (ahead.planes - 1) * ahead.plane_bytes + 64 * line);
    }
  }
}

// A dot product takes several cycles, so few vectors of sums alternate between two sets.
template <int kVectors>
constexpr int kSets = kHasDot && kVectors <= 4 ? 2 : 1;

template <GroupKind kKind, int kVectors>
BS_INLINE void add_groups(Words (*sums)[kVectors], const char* rows, const uint16_t* counts, const uint32_t*& weights,
                          const uint16_t*& offsets) {
  constexpr bool kIsCentred = kMerges && kKind >= kLargePair;
  constexpr int kBlocks = kGroupBlocks[kKind], kWords = kIsCentred ? 2 * kBlocks : kBlocks;
  constexpr int kUsedSets = smaller(kSets<kVectors>, kBlocks), kShare = kBlocks / kUsedSets;
  for (int32_t count = counts[kKind]; count > 0; --count, weights += kWords, offsets += kBlocks) {
    const char* starts[kBlocks];
    Words broadcast[kWords];
    BS_UNROLL for (int i = 0; i < kBlocks; ++i) starts[i] = opaque(rows + kOffsetUnit * int64_t{offsets[i]});
    BS_UNROLL for (int i = 0; i < kWords; ++i) broadcast[i] = in_register(all(weights[i]));
    BS_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      BS_UNROLL for (int set = 0; set < kUsedSets; ++set) {
        sums[set][vector] = add_group<kShare, kIsCentred>(sums[set][vector], starts + set * kShare,
                                                          vector * kVectorBytes, broadcast + set * kShare);
      }
    }
  }
}

// For the vectors from `first` on.
template <int kVectors>
void add_products(const Tile& tile, const Visit& visit, int32_t* quad_sums, int32_t first) {
  const uint32_t* weights = tile.weights + visit.first_weight;
  const uint16_t* offsets = tile.offsets + visit.first_offset;
  const char* rows = tile.rows + first * kVectorBytes;
  for (int channel = 0; channel < kQuad; ++channel) {
    int32_t* kept = quad_sums + channel * kTilePixels + first * kPixels;
    Words sums[kSets<kVectors>][kVectors] = {};
    if (visit.is_first) {
      const Words start = all(tile.rescaling->starts[kQuad * visit.quad + channel]);
      BS_UNROLL for (Words& sum : sums[0]) sum = start;
    } else {
      BS_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[0][vector] =
          load_bytes<Words>(kept + vector * kPixels);
    }
    add_groups<kFour>(sums, rows, visit.groups[channel], weights, offsets);
    add_groups<kPair>(sums, rows, visit.groups[channel], weights, offsets);
    if constexpr (kMerges) add_groups<kLargePair>(sums, rows, visit.groups[channel], weights, offsets);
    add_groups<kSingle>(sums, rows, visit.groups[channel], weights, offsets);
    BS_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      if (kSets<kVectors> > 1) sums[0][vector] += sums[kSets<kVectors> - 1][vector];
      store_bytes(kept + vector * kPixels, sums[0][vector]);
    }
  }
}

template <int kVectors>
void add_common_feeds(const Tile& tile, const Visit& visit, int32_t* quad_sums, int32_t first) {
  int32_t* kept = quad_sums + first * kPixels;
  const auto place = [&](int i) { return kept + i / kVectors * kTilePixels + i % kVectors * kPixels; };
  Words sums[kQuad * kVectors];
  BS_UNROLL for (int i = 0; i < kQuad * kVectors; ++i) {
    sums[i] =
        visit.is_first ? all(tile.rescaling->starts[kQuad * visit.quad + i / kVectors]) : load_bytes<Words>(place(i));
  }
  const char* rows = tile.rows + first * kVectorBytes;
  const uint32_t* weights = tile.weights + visit.first_weight;
  const uint16_t* offset = tile.offsets + visit.first_offset;
  for (const uint16_t* end = offset + visit.common_feeds; offset != end; ++offset, weights += kQuad) {
    const char* row = opaque(rows + kOffsetUnit * int64_t{*offset});
    Words pixels[kVectors];
    BS_UNROLL for (int i = 0; i < kVectors; ++i) pixels[i] = in_register(load_bytes<Words>(row + i * kVectorBytes));
    BS_UNROLL for (int i = 0; i < kQuad * kVectors; ++i) {
      sums[i] = dot(sums[i], pixels[i % kVectors], all(weights[i / kVectors]));
    }
  }
  BS_UNROLL for (int i = 0; i < kQuad * kVectors; ++i) store_bytes(place(i), sums[i]);
}

// Takes a tile's vectors kMost at a time.
template <int kMost>
class Strips {
 public:
  template <typename Pick>
  Strips(const Tile& tile, Pick pick) {
    const int32_t vectors = (tile.pixels + kPixels - 1) / kPixels;
    whole_ = (vectors - 1) / kMost * kMost;
    with_constant<kMost>(kMost, [&](auto count) { add_whole_ = pick(count); });
    with_constant<kMost>(vectors - whole_, [&](auto count) { add_rest_ = pick(count); });
  }

  BS_INLINE void add(const Tile& tile, const Visit& visit, int32_t* sums) const {
    for (int32_t first = 0; first < whole_; first += kMost) add_whole_(tile, visit, sums, first);
    add_rest_(tile, visit, sums, whole_);
  }

 private:
  using Add = void (*)(const Tile&, const Visit&, int32_t* sums, int32_t first);
  Add add_whole_ = nullptr, add_rest_ = nullptr;
  int32_t whole_;
};

void multiply(const Tile& tile) {
  const Strips<kMostVectors> apart(tile, [](auto count) { return add_products<count>; });
  const Strips<kHasDot ? kMostCommonVectors : 1> together(tile, [](auto count) { return add_common_feeds<count>; });
  const Finish finish = finish_for(tile);
  Lookahead ahead = tile.lookahead;
  for (const Visit* visit = tile.visits; visit != tile.visits_end; ++visit) {
    const int64_t slot = visit->is_first && visit->is_last ? 0 : 1 + visit->quad - tile.first_quad;
    int32_t* sums = tile.sums + slot * kQuadSums;
    fetch_ahead(tile, *visit, ahead);
    kHasDot && visit->common_feeds ? together.add(tile, *visit, sums) : apart.add(tile, *visit, sums);
    if (visit->is_last) finish(tile, visit->quad, sums);
  }
}

// The low 16 bits of each word of `a` with those of `b` above them, and the same for the high 16 bits.
template <int kHigh>
struct PairHalves {
  static constexpr int pick(int i, int lanes) { return i + i % 2 * lanes; }
  BS_INLINE static Halves of(Words a, Words b) {
    return kHigh ? shuffle<PairHalves>((Halves)(a >> 16), (Halves)b)
                 : shuffle<PairHalves>((Halves)a, (Halves)(b << 16));
  }
};

// One load of a row serves its four channels.
BS_INLINE void add_depthwise(Words* sums, const char* row, const char* next_row, const Words* weights) {
  const Words pixels = load_bytes<Words>(row);
  if constexpr (kHasDot) {
    BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) sums[channel] =
        dot(sums[channel], pixels, weights[channel]);
  } else {
    const Words next = load_bytes<Words>(next_row);
    const Halves low = PairHalves<0>::of(pixels, next), high = PairHalves<1>::of(pixels, next);
    const Halves channels[] = {low & 255, low >> 8, high & 255, high >> 8};
    BS_UNROLL for (int channel = 0; channel < kQuad; ++channel) {
      sums[channel] += multiply_halves((Words)channels[channel], weights[channel]);
    }
  }
}

void multiply_depthwise(const Tile& tile) {
  constexpr int kTapsInStep = kHasDot ? 1 : 2, kVectors = kRegisters > 16 ? 4 : 2;
  const Finish finish = finish_for(tile);
  const int32_t taps = tile.taps;
  const char* rows = tile.rows;
  Lookahead ahead = tile.lookahead;
  for (const Visit* visit = tile.visits; visit != tile.visits_end; ++visit, rows += taps * kRowBytes) {
    fetch_ahead(tile, *visit, ahead);
    for (int32_t pixel = 0; pixel < tile.pixels; pixel += kVectors * kPixels) {
      Words sums[kVectors][kQuad];
      BS_UNROLL for (int i = 0; i < kVectors * kQuad; ++i) {
        sums[i / kQuad][i % kQuad] = all(tile.rescaling->starts[kQuad * visit->quad + i % kQuad]);
      }
      const uint32_t* weights = tile.weights + visit->first_weight;
      for (int32_t tap = 0; tap < taps; tap += kTapsInStep, weights += kQuad) {
        const char* row = rows + tap * kRowBytes + 4 * pixel;
        const char* next_row = tap + 1 < taps ? row + kRowBytes : row;  // whose weights are zero
        const Words broadcast[] = {all(weights[0]), all(weights[1]), all(weights[2]), all(weights[3])};
        BS_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          add_depthwise(sums[vector], row + vector * kVectorBytes, next_row + vector * kVectorBytes, broadcast);
        }
      }
      BS_UNROLL for (int i = 0; i < kVectors * kQuad; ++i) {
        store_bytes(tile.sums + i % kQuad * kTilePixels + pixel + i / kQuad * kPixels, sums[i / kQuad][i % kQuad]);
      }
    }
    finish(tile, visit->quad, tile.sums);
  }
}

void take_largest(const Tile& tile) {
  using Bytes = Vector<uint8_t>;
  const int32_t taps = tile.taps, pixels = tile.pixels;
  const char* rows = tile.rows;
  Lookahead ahead = tile.lookahead;
  for (const Visit* visit = tile.visits; visit != tile.visits_end; ++visit, rows += taps * kRowBytes) {
    fetch_ahead(tile, *visit, ahead);
    uint32_t* result = tile.result + visit->quad * tile.plane_pixels + tile.first_pixel;
    for (int32_t pixel = 0; pixel < pixels; pixel += kPixels) {
      Bytes largest{};
      for (int32_t tap = 0; tap < taps; ++tap) {
        const Bytes own = (Bytes)(load_bytes<Words>(rows + tap * kRowBytes + 4 * pixel) ^ kFlip);
        largest = own > largest ? own : largest;
      }
      store_pixels(result + pixel, (Words)largest, pixels - pixel);
    }
  }
}

void look_up(const uint8_t* table, const uint8_t* from, uint8_t* to, int64_t count) {
  int64_t done = 0;
#if defined(__AVX2__) && !defined(SIMDE_NO_NATIVE)
  // A shuffle looks up 16 bytes, and gives zero for a negative index. So within each half of the table, an index that
  // falls by 16 at a time meets the differences between its rows up to its own.
  __m256i differences[16];
  for (int row = 0; row < 16; ++row) {
    const __m128i own = load_bytes<__m128i>(table + 16 * row);
    differences[row] = _mm256_broadcastsi128_si256(row % 8 ? own ^ load_bytes<__m128i>(table + 16 * row - 16) : own);
  }
  for (; done + 32 <= count; done += 32) {
    const __m256i bytes = load_bytes<__m256i>(from + done);
    __m256i index = bytes & _mm256_set1_epi8(0x7F), low{}, high{};
    BS_UNROLL for (int row = 0; row < 8; ++row) {
      low ^= _mm256_shuffle_epi8(differences[row], index), high ^= _mm256_shuffle_epi8(differences[8 + row], index);
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    store_bytes(to + done, _mm256_blendv_epi8(low, high, bytes));
  }
#endif
  for (; done < count; ++done) to[done] = table[from[done]];
}

void interleave_channels(const uint8_t* channels, int64_t pitch, int32_t present, uint32_t flip, uint32_t* quads,
                         int64_t count) {
  using Bytes = VectorOf<uint8_t, 16>::Type;
  const uint8_t* starts[kQuad];
  for (int channel = 0; channel < kQuad; ++channel) starts[channel] = channels + smaller(channel, present - 1) * pitch;
  int64_t pixel = 0;
  for (; pixel + 16 <= count; pixel += 16) {
    Bytes rows[kQuad];
    BS_UNROLL for (int row = 0; row < kQuad; ++row) rows[row] = load_bytes<Bytes>(starts[row] + pixel) ^ uint8_t(flip);
    interleave<kQuad, 16>(rows);
    BS_UNROLL for (int row = 0; row < kQuad; ++row) store_bytes(quads + pixel + 4 * row, rows[row]);
  }
  for (uint8_t* bytes = reinterpret_cast<uint8_t*>(quads); pixel < count; ++pixel) {
    for (int channel = 0; channel < kQuad; ++channel) bytes[kQuad * pixel + channel] = starts[channel][pixel] ^ flip;
  }
}

void deinterleave_channels(const uint32_t* quads, uint32_t flip, uint8_t* channels, int64_t pitch, int32_t present,
                           int64_t count) {
  using Bytes = VectorOf<uint8_t, 16>::Type;
  int64_t pixel = 0;
  for (; pixel + 16 <= count; pixel += 16) {
    Bytes rows[kQuad];
    BS_UNROLL for (int row = 0; row < kQuad; ++row) rows[row] =
        load_bytes<Bytes>(quads + pixel + 4 * row) ^ uint8_t(flip);
    deinterleave<kQuad, 1, 1>(rows);
    for (int row = 0; row < present; ++row) store_bytes(channels + row * pitch + pixel, rows[row]);
  }
  for (const uint8_t* bytes = reinterpret_cast<const uint8_t*>(quads); pixel < count; ++pixel) {
    for (int channel = 0; channel < present; ++channel)
      channels[channel * pitch + pixel] = bytes[kQuad * pixel + channel] ^ flip;
  }
}

}  // namespace

const Kernels BS_INT8_ISA = {kName,
                             kPixels,
                             kRowBytes,
                             kMerges,
                             kBias,
                             kHasDot,
                             gather,
                             share_rows,
                             multiply,
                             multiply_depthwise,
                             take_largest,
                             look_up,
                             interleave_channels,
                             deinterleave_channels};

}  // namespace blocksparse::cpu::int8
