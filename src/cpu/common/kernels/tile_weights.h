// Moves weights between the flat filter and vector tiles.
#pragma once

#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

// Up to a vector of weights that lie end to end in the filter, for each lane of one of a tile's vectors.
template <typename Element>
struct WeightSquare {
  Element* filter;
  const int64_t* starts;  // of each lane; spare lanes repeat the last
  int64_t lead;           // to what will be needed soon
  int lanes, length;
  bool lanes_adjoin;
  float* vectors[kFloats];  // where each weight lies in the tile, or null
};

template <typename Element, typename Move>
BS_INLINE void for_each_square(const TileWeights& job, Move move) {
  const VectorTile tile = job.tile;
  const Item& item = job.grid.items.rows[tile.item];
  const int64_t taps = job.tap_places.size, tap_step = job.tap_step, feed_step = job.feed_step;
  for (int32_t index = 0; index < item.link_count; ++index) {
    const Link& link = job.grid.links.rows[item.first_link + index];
    const BlockView block = job.grid.view(link);
    // Forward, a result's feeds lie end to end as well as their taps.
    const int64_t run = (block.source_step == 1 ? block.source_count : 1) * taps;
    for (int first = 0; first < tile.channel_count; first += kFloats) {
      const int32_t* places = job.grid.places.rows + link.first_place + tile.first_row + first;
      float* vector = job.weights + first / kFloats * job.vector_step;
      int64_t starts[kFloats];
      WeightSquare<Element> square;
      square.starts = starts, square.lanes = smaller(kFloats, tile.channel_count - first), square.lanes_adjoin = true;
      for (int lane = 0; lane < kFloats; ++lane) {
        starts[lane] = (block.first_pair + int64_t{places[smaller(lane, square.lanes - 1)]} * block.result_step) * taps;
        square.lanes_adjoin &= lane >= square.lanes || starts[lane] == starts[0] + lane;
      }
      square.lead = block.source_step == 1 ? kFloats * run : 4 * block.source_step * taps;
      for (int64_t source = 0, tap = 0; source < block.source_count;) {
        for (int64_t done = 0; done < run; done += kFloats) {
          square.filter = static_cast<Element*>(job.filter) + source * block.source_step * taps + tap;
          square.length = smaller<int64_t>(kFloats, run - done);
          for (int i = 0; i < square.length; ++i) {
            const int64_t feed =
                tile.merged_feeds ? tile.merged_feeds[link.first_feed + source] : link.first_feed + source;
            const int64_t place = job.tap_places.rows[tap];
            square.vectors[i] = place < 0 ? nullptr : vector + place * tap_step + feed * feed_step;
            if (++tap == taps) tap = 0, ++source;
          }
          move(square);
        }
      }
    }
  }
}

template <typename Element>
void pack_tile_weights(const TileWeights& job) {
  const bool adds = job.tile.merged_feeds;
  const int64_t vectors = (job.tile.channel_count + kFloats - 1) / kFloats;
  if (adds) __builtin_memset(job.weights, 0, sizeof(Floats) * vectors * job.tile.feeds * job.tap_count);
  for_each_square<const Element>(job, [=](const auto& square) BS_INLINE_LAMBDA {
    const auto put = [=](float* to, Floats values) BS_INLINE_LAMBDA {
      if (to) store(to, adds ? load(to) + values : values);
    };
    if (square.lanes_adjoin && square.length == 1) {
      return put(square.vectors[0], load_first(square.filter + square.starts[0], square.lanes));
    }
    Floats rows[kFloats];
    BS_UNROLL for (int i = 0; i < kFloats; ++i) {
      rows[i] = load_first(square.filter + square.starts[i], square.length);
      prefetch<false>(square.filter + square.starts[i], square.lead);
    }
    transpose<float>(rows);
    BS_UNROLL for (int i = 0; i < kFloats; ++i) {
      if (i < square.length) put(square.vectors[i], rows[i]);
    }
  });
}

template <typename Element>
void unpack_tile_weights(const TileWeights& job) {
  for_each_square<Element>(job, [](const auto& square) BS_INLINE_LAMBDA {
    const auto get = [&](int i) BS_INLINE_LAMBDA {
      return i < square.length && square.vectors[i] ? load(square.vectors[i]) : Floats{};
    };
    if (square.lanes_adjoin && square.length == 1) {
      return store_first(square.filter + square.starts[0], get(0), square.lanes);
    }
    Floats rows[kFloats];
    BS_UNROLL for (int i = 0; i < kFloats; ++i) rows[i] = get(i);
    transpose<float>(rows);
    BS_UNROLL for (int i = 0; i < kFloats; ++i) {
      if (i < square.lanes) store_first(square.filter + square.starts[i], rows[i], square.length);
    }
  });
}

}  // namespace
}  // namespace blocksparse::cpu
