"""Replays the tables in NumPy and holds them to the definition of the convolution.

A product is one pair of channels at one tap and position. The tables are factored, so every product is done exactly
once if each pair is, each (position, tap) of each axis is, and each tile is.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..bsr_tables import EDGE
from ..channel_tables import TILE_CHANNELS
from ..image_tables import TILE_POSITIONS
from ..integers import Ints, expand, offsets
from ..limits import MAX_INDEX
from ..plan import Plan
from .bsr import ORDERS, matrix
from .tables import Columns, read_columns, row_of, tile_counts

Tables = dict[str, Columns]


class Fault(NamedTuple):
    table: str
    row: int
    problem: str

    def __str__(self) -> str:
        return f"{self.table} row {self.row}: {self.problem}"


class _FaultFoundError(Exception):
    pass


def check(plan: Plan) -> list[Fault]:
    """The first fault of each part of the plan. With none, each pass does every product exactly once, every index is
    in range and every magic constant is exact."""
    tables = read_columns(plan)
    image_steps = _check_axes, _check_runs, _check_tiles
    # A later step of a part trusts the earlier ones.
    parts: list[list[Callable[[Plan, Tables], None]]] = [
        [
            _check_blocks,
            partial(_check_grid, "fprop"),
            _check_updat,
            partial(_check_grid, "bprop"),
            _check_sorted_places,
            *(partial(_check_bsr, direction, order) for direction in ("fprop", "bprop") for order in ORDERS),
            _check_norms,
            _check_routes,
        ],
        [partial(step, "mpq") for step in image_steps],
        [partial(step, "dhw") for step in image_steps],
        [_check_taps],
    ]
    faults = []
    for steps in parts:
        try:
            for step in steps:
                step(plan, tables)
        except _FaultFoundError as found:
            faults.append(found.args[0])
    return faults


def _require(table: str, holds: Any, problem: str, rows: Ints | None = None) -> None:
    """`holds` has an entry for each row of the table, or for each of `rows`."""
    if (wrong := np.flatnonzero(~np.atleast_1d(holds))).size:
        raise _FaultFoundError(Fault(table, int(wrong[0] if rows is None else rows[wrong[0]]), problem))


def _require_equal(table: str, columns: Columns, **expected: Any) -> None:
    for field, values in expected.items():
        got, want = columns[field], np.atleast_1d(values)
        common = min(len(got), len(want))
        if len(got) != len(want):
            raise _FaultFoundError(Fault(table, common, f"the table has {len(got)} rows, expected {len(want)}"))
        if (wrong := np.flatnonzero(got != want)).size:
            row = int(wrong[0])
            raise _FaultFoundError(Fault(table, row, f"{field} is {got[row]}, expected {want[row]}"))


def _require_once(table: str, values: Ints, size: int, what: str, rows: Ints | None = None) -> None:
    _require(table, values < size, f"the {what} is not below {size}", rows)
    counts = np.bincount(values, minlength=size)
    _require(table, counts[values] == 1, f"the {what} comes more than once", rows)
    if not counts.all():
        end = len(values) if rows is None else int(rows.max(initial=-1)) + 1
        raise _FaultFoundError(Fault(table, end, f"the table ends without {what} {np.argmin(counts)}"))


def _check_blocks(plan: Plan, tables: Tables) -> None:
    channel_map = plan.channel_map
    inputs, outputs, pairs = channel_map.input_counts, channel_map.output_counts, channel_map.pair_offsets
    _require_equal(
        "sizes",
        tables["sizes"],
        in_channels=channel_map.in_channels,
        out_channels=channel_map.out_channels,
        pairs=pairs[-1],
    )
    first_channels = offsets(inputs + outputs)[:-1]
    _require_equal(
        "block_lut",
        tables["block_lut"],
        first_channel=first_channels,
        input_count=inputs,
        output_count=outputs,
        first_pair=pairs[:-1],
    )
    _require_equal(
        "ck_lut", tables["ck_lut"], channel=np.concatenate([side for block in channel_map.blocks for side in block])
    )


def _check_grid(name: str, plan: Plan, tables: Tables) -> None:
    grid, links, blocks = tables[f"{name}_grid"], tables[f"{name}_links"], tables["block_lut"]
    results, places = tables[f"{name}_results"]["channel"], tables[f"{name}_places"]["place"]
    forward, counts = name == "fprop", grid["result_count"]
    _require(
        f"{name}_grid", (counts >= 1) & (counts <= TILE_CHANNELS), f"an item must have 1 to {TILE_CHANNELS} results"
    )
    _require_equal(f"{name}_grid", grid, lanes=2 ** np.ceil(np.log2(counts)).astype(np.int64))
    for field, lengths, size in (
        ("first_result", counts, len(results)),
        ("first_link", grid["link_count"], len(links["block"])),
    ):
        _require(f"{name}_grid", grid[field] + lengths <= size, f"the rows from {field} on do not exist")
        _require_equal(f"{name}_grid", grid, **{field: offsets(lengths)[:-1]})
        _require(
            f"{name}_grid", lengths.sum() == size, f"rows are left over after {field}", np.array([len(counts) - 1])
        )
    size = plan.channel_map.out_channels if forward else plan.channel_map.in_channels
    _require_once(f"{name}_results", results, size, "channel")

    item, _ = expand(grid["link_count"])
    _require(f"{name}_links", links["block"] < len(blocks["first_pair"]), "the block does not exist")
    first_channel, inputs, outputs, first_pair = (column[links["block"]] for column in blocks.values())
    feeds = offsets(inputs if forward else outputs)
    item_feeds = feeds[offsets(grid["link_count"])]
    _require_equal(
        f"{name}_links", links, first_feed=feeds[:-1] - item_feeds[item], first_place=offsets(counts[item])[:-1]
    )
    _require_equal(f"{name}_grid", grid, feed_count=np.diff(item_feeds))

    # A link's lane does every pair between one listed result and all the sources of the block.
    link, lane = expand(counts[item])
    _require(f"{name}_places", len(places) == len(link), "the table has the wrong length", np.array([len(places)]))
    _require(f"{name}_places", places < (outputs if forward else inputs)[link], "the place is past its block's list")
    listed = tables["ck_lut"]["channel"][(first_channel + inputs * forward)[link] + places]
    owned = results[grid["first_result"][item[link]] + lane]
    _require(f"{name}_places", listed == owned, f"the block lists another channel there than {name}_results gives")
    row, source = expand((inputs if forward else outputs)[link])
    output, input_ = (places[row], source) if forward else (source, places[row])
    pairs = first_pair[link[row]] + output * inputs[link[row]] + input_
    _require_once(f"{name}_links", pairs, plan.channel_map.pair_count, "pair", link[row])


def _check_updat(plan: Plan, tables: Tables) -> None:
    spans, grid = tables["updat_grid"], tables["fprop_grid"]
    _require("updat_grid", spans["item"] < len(grid["lanes"]), "the item does not exist")
    end = spans["first_feed"] + spans["feed_count"]
    _require(
        "updat_grid",
        (spans["feed_count"] > 0) & (end <= grid["feed_count"][spans["item"]]),
        "the item lacks those feeds",
    )
    item_feeds = offsets(grid["feed_count"])
    first = item_feeds[spans["item"]] + spans["first_feed"]
    row, feed = expand(spans["feed_count"])
    _require_once("updat_grid", first[row] + feed, item_feeds[-1], "feed", row)
    link_feeds = item_feeds[expand(grid["link_count"])[0]] + tables["fprop_links"]["first_feed"]
    first_link = np.searchsorted(link_feeds, first, side="right") - 1
    link_count = np.searchsorted(link_feeds, first + spans["feed_count"]) - first_link
    _require_equal("updat_grid", spans, first_link=first_link, link_count=link_count)


def _check_sorted_places(plan: Plan, tables: Tables) -> None:
    sizes = {"sorted_inputs": plan.channel_map.in_channels, "sorted_outputs": plan.channel_map.out_channels}
    for name, size in sizes.items():
        places = tables[name]["place"]
        _require(name, len(places) == size, "the table has the wrong length", np.array([len(places)]))
        _require(name, places < EDGE * size, "the place is out of range")
        counts = np.bincount(places)
        _require(name, counts[places] == 1, "the place comes more than once")
        _require(name, (places % EDGE == 0) | (counts[places - 1] == 1), "the lane before the place is empty")


def _check_bsr(direction: str, order: str, plan: Plan, tables: Tables) -> None:
    """Each block row must list a column as often as the map holds any one pair of that block: no less, and no more."""
    if (found := matrix(tables, direction, order)) is None:
        return
    groups, groups_name, columns_name = found.groups, f"{found.name}_groups", f"{found.name}_columns"
    row_count = int(found.result_places.max()) // EDGE + 1
    _require(groups_name, groups["row_count"] > 0, "the group is empty")
    _require(groups_name, groups["first_row"] + groups["row_count"] <= row_count, "its block rows do not exist")
    _require(
        groups_name, groups["first_column"] + groups["column_count"] <= len(found.columns), "its list is cut short"
    )
    group, rank = expand(groups["row_count"])
    rows = groups["first_row"][group] + rank
    _require_once(groups_name, rows, row_count, "block row", group)
    group = group[np.argsort(rows)]

    sources, results = plan.channel_map.pair_channels()[:: 1 if direction == "fprop" else -1]
    pairs, repeats = np.unique(found.result_places[results] << 32 | found.source_places[sources], return_counts=True)
    blocks, block = np.unique((pairs >> 32) // EDGE << 32 | (pairs & 0xFFFFFFFF) // EDGE, return_inverse=True)
    needs = np.zeros_like(blocks)
    np.maximum.at(needs, block, repeats)
    blocks = np.repeat(blocks, needs)

    counts = np.bincount(blocks >> 32, minlength=row_count)
    _require(groups_name, groups["column_count"][group] == counts, "the map has another number of blocks there", group)
    in_order = np.argsort(groups["first_row"])
    follows = groups["first_column"][in_order] == offsets(groups["column_count"][in_order])[:-1]
    _require(groups_name, follows, "its list does not follow that of the block row before", in_order)
    row, rank = expand(counts)
    listed = groups["first_column"][group[row]] + rank
    _require(columns_name, found.columns[listed] == blocks & 0xFFFFFFFF, "the map has another column there", listed)


def _check_norms(plan: Plan, tables: Tables) -> None:
    lengths = np.repeat(plan.channel_map.input_counts, plan.channel_map.output_counts)
    _require_equal(
        "norm_lut",
        tables["norm_lut"],
        first_pair=offsets(lengths)[:-1],
        pair_count=lengths,
        pair_step=np.ones_like(lengths),
    )


def _check_routes(plan: Plan, tables: Tables) -> None:
    if calls := plan.routing.calls:
        counts = [len(call) for call in calls]
        _require_equal("cudnn_calls", tables["cudnn_calls"], first_block=offsets(counts)[:-1], block_count=counts)
        _require_equal("cudnn_blocks", tables["cudnn_blocks"], block=np.concatenate(calls))


def _check_axes(name: str, plan: Plan, tables: Tables) -> None:
    inputs, outputs, filter_size, strides, *_ = np.array(plan.geometry.axes).T
    order, axes = 1 if name == "mpq" else -1, tables[f"{name}_axes"]
    results, sources = (outputs, inputs)[::order]
    result_step, source_step = (np.ones(3, np.int64), np.minimum(strides, inputs))[::order]
    _require_equal(
        f"{name}_axes",
        axes,
        result_size=results,
        source_size=sources,
        filter_size=filter_size,
        result_step=result_step,
        source_step=source_step,
        tile_samples=np.full(3, int(np.median(axes["tile_samples"]))),
    )
    positions = np.cumprod(axes["tile_length"]) * axes["tile_samples"]
    _require(
        f"{name}_axes",
        (positions >= 1) & (positions <= TILE_POSITIONS),
        f"a tile must have 1 to {TILE_POSITIONS} positions",
    )


def _check_runs(name: str, plan: Plan, tables: Tables) -> None:
    axes, runs, lut = tables[f"{name}_axes"], tables[f"{name}_lut"], f"{name}_lut"
    first_rows, first_phases = offsets(axes["filter_size"]), offsets(axes["result_step"])
    _require(lut, len(runs["tap"]) == first_rows[-1], "the table has the wrong length", np.array([len(runs["tap"])]))
    for number, axis in enumerate(plan.geometry.axes):
        rows, steps = np.arange(first_rows[number], first_rows[number + 1]), row_of(axes, number)
        _require_once(lut, runs["tap"][rows], axis.filter_size, "tap", rows)
        for row in rows:
            run, at = row_of(runs, row), np.array([row])
            reads = np.arange(axis.output_size) * axis.stride + run["tap"] * axis.dilation - axis.pad_before
            outputs = np.flatnonzero((reads >= 0) & (reads < axis.input_size))
            _require(
                lut,
                run["count"] == len(outputs),
                f"count is {run['count']}, but the tap lands {len(outputs)} times",
                at,
            )
            for side, want in zip(
                ("result", "source"), (outputs, reads[outputs])[:: 1 if name == "mpq" else -1], strict=True
            ):
                got = run[f"first_{side}"] + np.arange(run["count"]) * steps[f"{side}_step"]
                holds = np.array_equal(got, want) and run[f"first_{side}"] < steps[f"{side}_size"]
                _require(lut, holds, f"its {side}s are not those of the tap", at)
    axis_of_run, _ = expand(axes["filter_size"])
    phases = first_phases[axis_of_run] + runs["first_result"] % axes["result_step"][axis_of_run]
    _require(lut, np.diff(phases, prepend=0) >= 0, "the run is out of the order of phases")
    _require_equal(
        f"{name}_phases", tables[f"{name}_phases"], first_run=offsets(np.bincount(phases, minlength=first_phases[-1]))
    )


def _check_tiles(name: str, plan: Plan, tables: Tables) -> None:
    axes = tables[f"{name}_axes"]
    counts = tile_counts(axes)
    _check_magic(f"{name}_magic", tables, np.concatenate([axes["tile_length"], counts, axes["result_step"]]))
    _require_once(f"{name}_tiles", tables[f"{name}_tiles"]["tile"], math.prod(counts.tolist()), "tile")


def _check_taps(plan: Plan, tables: Tables) -> None:
    _check_magic("magic_trs", tables, np.cumprod([axis.filter_size for axis in plan.geometry.axes[::-1]])[::-1])


def _check_magic(name: str, tables: Tables, divisors: Ints) -> None:
    """An estimate's error grows with the dividend, so the largest dividends either side of a multiple decide."""
    _require_equal(name, tables[name], divisor=divisors)
    for row in range(len(divisors)):
        divisor, multiplier, shift = row_of(tables[name], row).values()
        last_multiple = MAX_INDEX // divisor * divisor
        for dividend in (last_multiple - 1, last_multiple, MAX_INDEX):
            quotient = dividend * multiplier >> shift
            _require(
                name,
                quotient == dividend // divisor,
                f"it gives {quotient} for {dividend} // {divisor}",
                np.array([row]),
            )
