"""The tables of the tensor-core kernels: each direction of the map as a block-sparse-row (BSR) matrix of 8x8 blocks.

Results are the matrix's rows and sources its columns. Channels take their places along an edge in natural order, or
sorted by class, which fills the blocks of a scattered map. Neighbouring block rows with the same block columns form a
group and share one list of them, so a wide dense block costs one list. Nothing here depends on a device or a kernel.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .block_lists import Side
from .channel_classes import ChannelClasses
from .integers import Ints, expand, offsets
from .layouts import LAYOUTS
from .packing import Words
from .zorder import z_order

EDGE = 8  # part of the format, like the width of a field

# A wide, scattered map can need a block for nearly every pair. Its matrix is left out once a step would take more
# entries than both of these allow, since a user of the CPU would pay for it too (docs/internals/plan.md).
_FREE_ENTRIES = 2**21
_ENTRIES_PER_LISTED_CHANNEL = 8


class _TooLargeError(Exception):
    pass


class _Lists(NamedTuple):
    """Lists of different lengths, end to end."""

    values: Ints
    counts: Ints

    def rows_of(self, chosen: Ints, most: int) -> tuple[Ints, Ints]:
        """For every value of the chosen lists: the place of its list in `chosen`, and its own place in `values`."""
        if self.counts[chosen].sum() > most:
            raise _TooLargeError
        which, rank = expand(self.counts[chosen])
        return which, offsets(self.counts)[chosen][which] + rank

    def changes(self) -> Ints:
        """The lists that differ from the one before."""
        owner, _ = expand(self.counts)
        differs = np.diff(self.counts, prepend=-1) != 0
        differs[owner[self.values != self.values[np.arange(len(owner)) - self.counts[owner]]]] = True
        return np.flatnonzero(differs)


def bsr_tables(inputs: Side, outputs: Side, of_inputs: ChannelClasses, of_outputs: ChannelClasses) -> dict[str, Words]:
    most = max(_FREE_ENTRIES, _ENTRIES_PER_LISTED_CHANNEL * (len(inputs.channels) + len(outputs.channels)))
    input_places, output_places = _sorted_places(of_inputs), _sorted_places(of_outputs)
    tables = {
        "sorted_inputs": LAYOUTS["sorted_inputs"].pack(place=input_places),
        "sorted_outputs": LAYOUTS["sorted_outputs"].pack(place=output_places),
    }
    for name, results, result_places, sources, source_places in (
        ("fprop_bsr", of_outputs, np.arange(outputs.size), inputs, np.arange(inputs.size)),
        ("fprop_sorted", of_outputs, output_places, inputs, input_places),
        ("bprop_bsr", of_inputs, np.arange(inputs.size), outputs, np.arange(outputs.size)),
        ("bprop_sorted", of_inputs, input_places, outputs, output_places),
    ):
        try:
            needs = _columns_of_classes(results, sources, source_places, most)
            tables |= _pack(name, *_group_rows(results, result_places, *needs, most))
        except _TooLargeError:
            continue
    return tables


def _sorted_places(classes: ChannelClasses) -> Ints:
    """Each channel's place when classes follow one another, the unconnected one last.

    A class starts a new block row unless it fits what is left of the last one.
    """
    order = np.argsort(np.diff(classes.first)[classes.leaders] == 0, kind="stable")
    counts = classes.counts[order]
    ends, rooms = offsets(counts), -(-counts // EDGE) * EDGE
    # If a class starts a row, `jump` gives the next that does. Doubling its length finds them all in few steps.
    jump = np.append(np.searchsorted(ends, ends[:-1] + rooms, side="right") - 1, len(counts))
    starters = np.zeros(1, np.int64)
    while starters[-1] < len(counts):
        starters, jump = np.append(starters, jump[starters]), jump[jump]
    starters = starters[starters < len(counts)]
    gaps = np.repeat(offsets(rooms[starters])[:-1] - ends[starters], np.diff(starters, append=len(counts)))
    first_places = np.empty_like(counts)
    first_places[order] = ends[:-1] + gaps

    owner, rank = expand(classes.counts)
    places = np.empty_like(classes.channels)
    places[classes.channels] = first_places[owner] + rank
    return places


def _gather(owners: Ints, values: Ints, owner_count: int) -> tuple[_Lists, Ints, Ints]:
    """Each owner's distinct values, ascending; the order that sorts the entries; where each value starts in that."""
    keys = owners << 32 | values
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    distinct = order[starts]
    return _Lists(values[distinct], np.bincount(owners[distinct], minlength=owner_count)), order, starts


def _columns_of_classes(results: ChannelClasses, sources: Side, source_places: Ints, most: int) -> tuple[_Lists, Ints]:
    """Each class's block columns, and how often each must come: as often as one of its channels feeds the class."""
    places = source_places[sources.channels]
    of_blocks, order, starts = _gather(expand(sources.counts)[0], places // EDGE, len(sources.counts))
    masks: NDArray[np.uint8] = np.bitwise_or.reduceat(1 << places[order] % EDGE, starts).astype(np.uint8)

    owner, link = _Lists(results.blocks, np.diff(results.first)).rows_of(results.leaders, most)
    which, entry = of_blocks.rows_of(results.blocks[link], most)
    of_classes, order, starts = _gather(owner[which], of_blocks.values[entry], len(results.counts))
    masks, repeats = masks[entry[order]], np.ones_like(starts)
    for lane in range(EDGE):
        repeats = np.maximum(repeats, np.add.reduceat(masks >> lane & 1, starts, dtype=np.int64))
    return of_classes, repeats


def _group_rows(
    results: ChannelClasses, result_places: Ints, of_classes: _Lists, repeats: Ints, most: int
) -> tuple[Ints, _Lists]:
    """Each group's first row and then the end, and each group's block columns."""
    rows = result_places[results.channels] // EDGE
    row_count = int(rows.max()) + 1
    classes_of_rows, _, _ = _gather(rows, expand(results.counts)[0], row_count)
    # Rows of the same classes are merged first, so that each does not list their columns again.
    first_rows = classes_of_rows.changes()
    owner, member = classes_of_rows.rows_of(first_rows, len(rows))
    which, entry = of_classes.rows_of(classes_of_rows.values[member], most)
    distinct, order, starts = _gather(owner[which], of_classes.values[entry], len(first_rows))
    repeats = np.maximum.reduceat(repeats[entry[order]], starts)
    columns = _Lists(np.repeat(distinct.values, repeats), np.diff(offsets(repeats)[offsets(distinct.counts)]))

    groups = columns.changes()
    _, kept = columns.rows_of(groups, most)
    return np.append(first_rows[groups], row_count), _Lists(columns.values[kept], columns.counts[groups])


def _pack(name: str, first_rows: Ints, columns: _Lists) -> dict[str, Words]:
    # Groups that write or read neighbouring channels run close in time.
    first_columns = offsets(columns.counts)[:-1]
    order = z_order(first_rows[:-1], np.append(columns.values, 0)[np.where(columns.counts > 0, first_columns, -1)])
    return {
        f"{name}_groups": LAYOUTS[f"{name}_groups"].pack(
            first_row=first_rows[order],
            row_count=np.diff(first_rows)[order],
            first_column=first_columns[order],
            column_count=columns.counts[order],
        ),
        f"{name}_columns": LAYOUTS[f"{name}_columns"].pack(column=columns.values),
    }
