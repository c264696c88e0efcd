"""A plan's tables, read back from the very bytes that the kernels get."""

import math
from typing import Any

import numpy as np

from ..integers import Ints, integer
from ..layouts import LAYOUTS
from ..packing import Words, deserialize
from ..plan import Plan

Columns = dict[str, Ints]

PASSES = ("fprop", "bprop", "updat")
CHANNEL_PREFIX = {"fprop": "fprop", "bprop": "bprop", "updat": "fprop"}
IMAGE_PREFIX = {"fprop": "mpq", "bprop": "dhw", "updat": "mpq"}


def read_tables(plan: Plan) -> dict[str, Words]:
    routes = deserialize(plan.route_bytes, LAYOUTS) if plan.route_bytes else {}
    return {
        **deserialize(plan.channel_bytes, LAYOUTS),
        **deserialize(plan.image_bytes, LAYOUTS),
        **{name: words for name, words in routes.items() if name.startswith("cudnn")},
        "norm_lut": plan.norm_lut,
    }


def read_columns(plan: Plan) -> dict[str, Columns]:
    return {name: LAYOUTS[name].unpack(words) for name, words in read_tables(plan).items()}


def table(plan: Plan, name: str, rows: slice = slice(None)) -> list[dict[str, int]]:
    """Some rows of a table, with packed fields under their own names.

    >>> from blocksparse.lut import Window
    >>> table(Plan([([0, 1], [0])], Window(3).on(8)), "block_lut")
    [{'row': 0, 'first_channel': 0, 'input_count': 2, 'output_count': 1, 'first_pair': 0}]
    """
    return rows_in(read_tables(plan), name, rows)


def rows_in(tables: dict[str, Words], name: str, rows: slice) -> list[dict[str, int]]:
    if name not in tables:
        raise ValueError(f"table must be one of {', '.join(tables)}, got {name!r}")
    columns = {"row": np.arange(len(tables[name]))[rows], **LAYOUTS[name].unpack(tables[name][rows])}
    return [dict(zip(columns, map(int, values), strict=True)) for values in zip(*columns.values(), strict=True)]


def row_of(columns: Columns, row: int) -> dict[str, int]:
    return {field: int(values[row]) for field, values in columns.items()}


def tile_counts(axes: Columns) -> Ints:
    return -(-axes["result_size"] // (axes["result_step"] * axes["tile_length"]))


def work_item(plan: Plan, pass_name: str = "fprop", item: int = 0, tile: int = 0, phase: int = 0) -> dict[str, Any]:
    """What row `item` of a pass's grid reads and writes on row `tile` of its tiles, in one of the stride's phases.

    Positions are given for each axis in use, and every combination of them is meant. The filter gradient reads the
    results, which are the output's gradient, and writes the weights between them and the sources.

    >>> from blocksparse.lut import Window
    >>> found = work_item(Plan([([4, 2], [1])], Window(3, padding="same").on(4)), item=1)
    >>> found["result_channels"], found["source_channels"], found["axes"][0]["taps"][0]
    ([1], [4, 2], [None, 0, 1, 2])
    """
    if pass_name not in PASSES:
        raise ValueError(f"pass must be one of {', '.join(PASSES)}, got {pass_name!r}")
    tables = read_columns(plan)
    row = row_of(tables[f"{pass_name}_grid"], integer("item", item, 0, len(plan.tables[f"{pass_name}_grid"]) - 1))
    prefix = IMAGE_PREFIX[pass_name]
    axes, tiles = tables[f"{prefix}_axes"], tables[f"{prefix}_tiles"]["tile"]
    corner = np.unravel_index(tiles[integer("tile", tile, 0, len(tiles) - 1)], tile_counts(axes))
    phases = np.unravel_index(
        integer("phase", phase, 0, math.prod(axes["result_step"].tolist()) - 1), axes["result_step"]
    )
    return {
        "pass": pass_name,
        "item": item,
        "tile": tile,
        "phase": phase,
        "samples": int(axes["tile_samples"][0]),
        **_channels(tables, pass_name, row),
        "axes": [
            _axis(tables, prefix, axis, int(corner[axis]), int(phases[axis]))
            for axis in range(3 - plan.geometry.rank, 3)
        ],
    }


def _channels(tables: dict[str, Columns], pass_name: str, row: dict[str, int]) -> dict[str, list[int]]:
    prefix, links = CHANNEL_PREFIX[pass_name], slice(row["first_link"], row["first_link"] + row["link_count"])
    owner = row_of(tables["fprop_grid"], row["item"]) if pass_name == "updat" else row
    blocks = tables[f"{prefix}_links"]["block"][links].tolist()
    sources: list[int] = []
    for block in (row_of(tables["block_lut"], number) for number in blocks):
        listed = tables["ck_lut"]["channel"][block["first_channel"] :][: block["input_count"] + block["output_count"]]
        sources += np.split(listed, [block["input_count"]])[prefix == "bprop"].tolist()
    if pass_name == "updat":
        sources = sources[row["first_feed"] - tables["fprop_links"]["first_feed"][links.start] :][: row["feed_count"]]
    results = tables[f"{prefix}_results"]["channel"][owner["first_result"] :][: owner["result_count"]]
    return {"blocks": blocks, "result_channels": results.tolist(), "source_channels": sources}


def _axis(tables: dict[str, Columns], prefix: str, number: int, corner: int, phase: int) -> dict[str, Any]:
    axes = tables[f"{prefix}_axes"]
    axis = row_of(axes, number)
    step, span = axis["result_step"], axis["result_step"] * axis["tile_length"]
    results = list(range(corner * span + phase, min((corner + 1) * span, axis["result_size"]), step))
    first_run, end_run = tables[f"{prefix}_phases"]["first_run"][axes["result_step"][:number].sum() + phase :][:2]
    taps: dict[int, list[int | None]] = {}
    for run in (row_of(tables[f"{prefix}_lut"], index) for index in range(first_run, end_run)):
        ranks = [(result - run["first_result"]) // step for result in results]
        taps[run["tap"]] = [
            run["first_source"] + i * axis["source_step"] if 0 <= i < run["count"] else None for i in ranks
        ]
    sources = sorted({source for read in taps.values() for source in read if source is not None})
    return {"results": results, "sources": sources, "taps": taps}
