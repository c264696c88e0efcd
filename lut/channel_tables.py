"""The part of a plan that depends on the channel map alone.

A work item owns up to `TILE_CHANNELS` results of one class, which lie in exactly the same blocks. Its links name those
blocks; its feeds are their sources, end to end. So each result has one owner, however the blocks overlap.
"""

from typing import NamedTuple

import numpy as np

from .block_lists import Side
from .bsr_tables import bsr_tables
from .channel_classes import ChannelClasses, channel_classes
from .channel_map import ChannelMap
from .integers import Ints, cut, expand, offsets
from .layouts import LAYOUTS
from .packing import Words
from .zorder import z_order

# The planner's choices. The core cannot trust a table, so src/core/tables.h holds the most that its kernels accept.
TILE_CHANNELS = 64
TILE_FEEDS = 64


class _Grid(NamedTuple):
    results: Ints
    result_counts: Ints
    link_counts: Ints
    link_blocks: Ints
    link_feeds: Ints  # where each link's feeds start, counted over all items, and then their end
    places: Ints

    @property
    def item_feeds(self) -> Ints:
        return self.link_feeds[offsets(self.link_counts)]


def channel_tables(channel_map: ChannelMap) -> dict[str, Words]:
    inputs, outputs = channel_map._inputs, channel_map._outputs
    first_channel = offsets(inputs.counts + outputs.counts)
    block, place = expand(inputs.counts + outputs.counts)
    is_input = place < inputs.counts[block]
    channels = np.empty(len(block), np.int64)
    channels[is_input], channels[~is_input] = inputs.channels, outputs.channels
    of_inputs, of_outputs = channel_classes(inputs), channel_classes(outputs)
    forward = _grid(of_outputs, inputs)
    return {
        "sizes": LAYOUTS["sizes"].pack(
            in_channels=inputs.size, out_channels=outputs.size, pairs=channel_map.pair_count
        ),
        "block_lut": LAYOUTS["block_lut"].pack(
            first_channel=first_channel[:-1],
            input_count=inputs.counts,
            output_count=outputs.counts,
            first_pair=channel_map.pair_offsets[:-1],
        ),
        "ck_lut": LAYOUTS["ck_lut"].pack(channel=channels),
        **_grid_tables("fprop", forward),
        **_grid_tables("bprop", _grid(of_inputs, outputs)),
        "updat_grid": _updat_grid(forward),
        **bsr_tables(inputs, outputs, of_inputs, of_outputs),
    }


def norm_lut(channel_map: ChannelMap, per_input: bool = False) -> Words:
    """The pairs in the filter of each output of each block; `per_input` serves the transposed convolution."""
    block, place = expand(channel_map.input_counts if per_input else channel_map.output_counts)
    first_pair, inputs = channel_map.pair_offsets[block], channel_map.input_counts[block]
    pack = LAYOUTS["norm_lut"].pack
    if per_input:
        return pack(first_pair=first_pair + place, pair_count=channel_map.output_counts[block], pair_step=inputs)
    return pack(first_pair=first_pair + place * inputs, pair_count=inputs, pair_step=np.ones_like(block))


def _grid(results: ChannelClasses, sources: Side) -> _Grid:
    channels, class_counts, first, blocks, places = results
    owner, start, result_counts = cut(class_counts, TILE_CHANNELS)
    start += offsets(class_counts)[owner]

    # Items that write or read neighbouring channels run close in time.
    heads = channels[start]
    lowest_source = np.append(np.minimum.reduceat(sources.channels, offsets(sources.counts)[:-1])[blocks], 0)
    order = z_order(heads, lowest_source[np.where(first[heads + 1] > first[heads], first[heads], -1)])
    start, result_counts, heads = start[order], result_counts[order], heads[order]
    item, lane = expand(result_counts)

    link_counts = np.diff(first)[heads]
    link_item, link_rank = expand(link_counts)
    link_blocks = blocks[first[heads[link_item]] + link_rank]
    link, link_lane = expand(result_counts[link_item])
    link_places = places[first[channels[start[link_item[link]] + link_lane]] + link_rank[link]]
    link_feeds = offsets(sources.counts[link_blocks])
    return _Grid(channels[start[item] + lane], result_counts, link_counts, link_blocks, link_feeds, link_places)


def _grid_tables(prefix: str, grid: _Grid) -> dict[str, Words]:
    item, _ = expand(grid.link_counts)
    return {
        f"{prefix}_grid": LAYOUTS[f"{prefix}_grid"].pack(
            first_result=offsets(grid.result_counts)[:-1],
            first_link=offsets(grid.link_counts)[:-1],
            link_count=grid.link_counts,
            feed_count=np.diff(grid.item_feeds),
            result_count=grid.result_counts,
            lanes=1 << np.ceil(np.log2(grid.result_counts)).astype(np.int64),
        ),
        f"{prefix}_results": LAYOUTS[f"{prefix}_results"].pack(channel=grid.results),
        f"{prefix}_links": LAYOUTS[f"{prefix}_links"].pack(
            block=grid.link_blocks,
            first_feed=grid.link_feeds[:-1] - grid.item_feeds[item],
            first_place=offsets(grid.result_counts[item])[:-1],
        ),
        f"{prefix}_places": LAYOUTS[f"{prefix}_places"].pack(place=grid.places),
    }


def _updat_grid(forward: _Grid) -> Words:
    """The filter gradient's items: a forward item's results by up to `TILE_FEEDS` of its feeds."""
    item, first_feed, feed_count = cut(np.diff(forward.item_feeds), TILE_FEEDS)
    order = z_order(item, first_feed // TILE_FEEDS)
    item, first_feed, feed_count = item[order], first_feed[order], feed_count[order]
    start = forward.item_feeds[item] + first_feed
    first_link = np.searchsorted(forward.link_feeds, start, side="right") - 1
    link_count = np.searchsorted(forward.link_feeds, start + feed_count) - first_link
    return LAYOUTS["updat_grid"].pack(
        item=item, first_feed=first_feed, first_link=first_link, feed_count=feed_count, link_count=link_count
    )
