// Moves weights between the flat filter and the order in which a tile consumes them.
#include "cpu/common/kernels/outer_product.h"
#include "cpu/direct/kernels.h"

namespace blocksparse::cpu {
namespace {

// Where a link's weights for each of a tile's rows lie in the flat filter.
template <int kRows>
struct LinkRows {
  BS_INLINE LinkRows(const ChannelGrid& grid, const RowTile& tile, const Link& link, int64_t taps) {
    const BlockView block = grid.view(link);
    const int32_t* places = grid.places.rows + link.first_place + tile.first_row;
    BS_UNROLL for (int r = 0; r < kRows; ++r) start[r] =
        (block.first_pair + int64_t{places[r]} * block.result_step) * taps;
    feeds = block.source_count;
    feed_step = block.source_step * taps;
  }

  int64_t start[kRows], feed_step;
  int32_t feeds;
};

// Whether the filter holds a feed's weights in the order of the tile's steps, so that vectors can move them.
template <int kRows>
BS_INLINE bool is_in_order(const RowTile& tile, const Taps& taps) {
  return (kRows & (kRows - 1)) == 0 && !tile.merged_feeds && taps.in_filter_order;
}

template <typename Element, int kRows>
BS_INLINE void interleave_rows(const Element* filter, const int64_t* start, int64_t length, RealOf<Element>* to) {
  constexpr int kCount = kLanes<RealOf<Element>>;
  for (int64_t done = 0; done < length; done += kCount) {
    const int width = smaller<int64_t>(kCount, length - done);
    VectorFor<Element> rows[kRows];
    BS_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = load_first(filter + start[r] + done, width);
    interleave<kRows, kCount>(rows);
    BS_UNROLL for (int r = 0; r < kRows; ++r) {
      if (r * kCount >= width * kRows) break;
      store_first(to + done * kRows + r * kCount, rows[r], smaller(kCount, width * kRows - r * kCount));
    }
  }
}

template <typename Element, int kRows>
BS_INLINE void deinterleave_rows(const RealOf<Element>* from, int64_t length, Element* filter, const int64_t* start) {
  constexpr int kCount = kLanes<RealOf<Element>>;
  for (int64_t done = 0; done < length; done += kCount) {
    const int width = smaller<int64_t>(kCount, length - done);
    VectorFor<Element> rows[kRows];
    BS_UNROLL for (int r = 0; r < kRows; ++r) {
      const int left = width * kRows - r * kCount;
      rows[r] = left > 0 ? load_first(from + done * kRows + r * kCount, smaller(kCount, left)) : VectorFor<Element>{};
    }
    deinterleave<kRows, 1, 1>(rows);
    BS_UNROLL for (int r = 0; r < kRows; ++r) store_first(filter + start[r] + done, rows[r], width);
  }
}

template <typename Element, int kRows>
void pack_tile_weights(const ChannelGrid& grid, const RowTile& tile, const Taps& taps, const Element* filter,
                       RealOf<Element>* weights) {
  const Item& item = grid.items.rows[tile.item];
  const int32_t* merged = tile.merged_feeds;
  if (merged) __builtin_memset(weights, 0, sizeof *weights * tile.feeds * taps.live.size * kRows);
  for (int32_t index = 0; index < item.link_count; ++index) {
    const Link& link = grid.links.rows[item.first_link + index];
    const LinkRows<kRows> rows(grid, tile, link, taps.filter_count);
    // Forward, a row's feeds lie end to end as well.
    const int32_t together = rows.feed_step == taps.live.size ? rows.feeds : 1;
    if (is_in_order<kRows>(tile, taps) && together * taps.live.size >= 3) {
      for (int32_t source = 0; source < rows.feeds; source += together) {
        interleave_rows<Element, kRows>(filter + source * rows.feed_step, rows.start, together * taps.live.size,
                                        weights + (link.first_feed + source) * taps.live.size * kRows);
      }
      continue;
    }
    for (const TapRange* phase = taps.phases.rows; phase != taps.phases.rows + taps.phases.size; ++phase) {
      for (int32_t source = 0; source < rows.feeds; ++source) {
        const int64_t feed = merged ? merged[link.first_feed + source] : link.first_feed + source;
        auto* to = weights + (int64_t{phase->first} * tile.feeds + feed * phase->count) * kRows;
        for (int32_t tap = phase->first; tap < phase->first + phase->count; ++tap, to += kRows) {
          const Element* from = filter + source * rows.feed_step + taps.live.rows[tap];
          if (merged) {
            BS_UNROLL for (int r = 0; r < kRows; ++r) to[r] += load_one(from + rows.start[r]);
          } else {
            BS_UNROLL for (int r = 0; r < kRows; ++r) to[r] = load_one(from + rows.start[r]);
          }
        }
      }
    }
  }
}

template <typename Element, int kRows>
void unpack_tile_weights(const ChannelGrid& grid, const RowTile& tile, const UpdatItem& span, const Taps& taps,
                         const RealOf<Element>* weights, Element* filter) {
  const int64_t live = taps.live.size;
  for (int32_t index = 0; index < span.link_count; ++index) {
    const Link& link = grid.links.rows[span.first_link + index];
    const LinkRows<kRows> rows(grid, tile, link, taps.filter_count);
    const int32_t first = index == 0 ? span.first_feed : link.first_feed;
    const int32_t count = smaller(link.first_feed + rows.feeds, span.first_feed + span.feed_count) - first;
    Element* to = filter + (first - link.first_feed) * rows.feed_step;
    if (is_in_order<kRows>(tile, taps) && count * live >= 4) {
      deinterleave_rows<Element, kRows>(weights + first * live * kRows, count * live, to, rows.start);
      continue;
    }
    if (live < taps.filter_count) {
      for (int64_t start : rows.start) __builtin_memset(to + start, 0, sizeof *to * count * rows.feed_step);
    }
    for (int32_t feed = first; feed < first + count; ++feed, to += rows.feed_step) {
      const auto* from = weights + (tile.merged_feeds ? tile.merged_feeds[feed] : feed) * live * kRows;
      for (int64_t tap = 0; tap < live; ++tap, from += kRows) {
        BS_UNROLL for (int r = 0; r < kRows; ++r) store_one(to + rows.start[r] + taps.live.rows[tap], from[r]);
      }
    }
  }
}

template <typename Element>
void pack_weights(const ChannelGrid& grid, const RowTile& tile, const Taps& taps, const void* filter, void* weights) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) {
    pack_tile_weights<Element, rows>(grid, tile, taps, static_cast<const Element*>(filter),
                                     static_cast<RealOf<Element>*>(weights));
  });
}

template <typename Element>
void unpack_weights(const ChannelGrid& grid, const RowTile& tile, const UpdatItem& span, const Taps& taps,
                    const void* weights, void* filter) {
  with_constant<kTileRows>(tile.rows, [&](auto rows) {
    const auto* from = static_cast<const RealOf<Element>*>(weights);
    unpack_tile_weights<Element, rows>(grid, tile, span, taps, from, static_cast<Element*>(filter));
  });
}

}  // namespace

template <>
const WeightKernels& compiled<WeightKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    return WeightKernels{pack_weights<decltype(element)>, unpack_weights<decltype(element)>};
  });
}

}  // namespace blocksparse::cpu
