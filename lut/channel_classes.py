"""A map turned around: for each channel of one side, the blocks that list it.

Channels that lie in exactly the same blocks form a class. As results they are fed by the same sources, so every table
treats them alike.
"""

from typing import NamedTuple

import numpy as np

from .block_lists import Side
from .integers import Ints, expand, offsets


class ChannelClasses(NamedTuple):
    """Classes are in the order of their lowest channels.

    Channel c lies in `blocks[first[c]:first[c + 1]]`, and the same slice of `places` says where each lists it.
    """

    channels: Ints  # class after class
    counts: Ints  # of each class
    first: Ints
    blocks: Ints
    places: Ints

    @property
    def leaders(self) -> Ints:
        """The lowest channel of each class."""
        return self.channels[offsets(self.counts)[:-1]]


def channel_classes(side: Side) -> ChannelClasses:
    by_channel = np.argsort(side.channels, kind="stable")
    blocks, places = (column[by_channel] for column in expand(side.counts))
    first = offsets(np.bincount(side.channels, minlength=side.size))
    leaders = _leaders(blocks, first)
    _, counts = np.unique(leaders, return_counts=True)
    return ChannelClasses(np.argsort(leaders, kind="stable"), counts, first, blocks, places)


def _leaders(blocks: Ints, first: Ints) -> Ints:
    """For each channel c, the lowest one in exactly the same blocks. Its own are blocks[first[c]:first[c + 1]]."""
    counts = np.diff(first)
    leaders = np.empty(len(counts), np.int64)
    by_count = np.argsort(counts, kind="stable")
    for channels in np.split(by_count, np.flatnonzero(np.diff(counts[by_count])) + 1):
        count = int(counts[channels[0]])
        if count == 0:
            leaders[channels] = channels[0]
            continue
        lists = blocks[first[channels, None] + np.arange(count)].view(f"V{8 * count}").ravel()
        _, leader, kind = np.unique(lists, return_index=True, return_inverse=True)
        leaders[channels] = channels[leader[kind]]
    return leaders
