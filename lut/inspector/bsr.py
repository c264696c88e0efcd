"""The BSR tables, which the tensor-core kernels follow, read back as matrices."""

from typing import Any, NamedTuple

import numpy as np

from ..bsr_tables import EDGE
from ..integers import Ints, integer
from ..plan import Plan
from .tables import CHANNEL_PREFIX, PASSES, Columns, read_columns, row_of

ORDERS = {"natural": "bsr", "sorted": "sorted"}  # and their part in the tables' names


class Matrix(NamedTuple):
    """`result_places` and `source_places` give each channel's block row or column times 8, plus its lane there."""

    name: str
    groups: Columns
    columns: Ints
    result_places: Ints
    source_places: Ints


def matrix(tables: dict[str, Columns], direction: str, order: str) -> Matrix | None:
    """None where the planner left it out for its size."""
    name = f"{direction}_{ORDERS[order]}"
    if f"{name}_groups" not in tables:
        return None
    sides = [tables[f"sorted_{side}"]["place"] for side in ("outputs", "inputs")]
    results, sources = (places if order == "sorted" else np.arange(len(places)) for places in sides)
    if direction == "bprop":
        results, sources = sources, results
    return Matrix(name, tables[f"{name}_groups"], tables[f"{name}_columns"]["column"], results, sources)


def matrix_facts(tables: dict[str, Columns]) -> list[dict[str, Any]]:
    """The size of each matrix that the plan has, and the fraction of its blocks' entries that hold a weight."""
    facts = []
    for direction, order in ((direction, order) for direction in ("fprop", "bprop") for order in ORDERS):
        if found := matrix(tables, direction, order):
            rows = found.groups["row_count"]
            blocks = int(rows @ found.groups["column_count"])
            fill = int(tables["sizes"]["pairs"][0]) / (blocks * EDGE**2)
            sizes = {"block_rows": int(rows.sum()), "groups": len(rows), "blocks": blocks, "fill": fill}
            facts.append({"pass": direction, "order": order, **sizes})
    return facts


def block_row(plan: Plan, pass_name: str = "fprop", row: int = 0, order: str = "natural") -> dict[str, Any]:
    """The channels of one block row of a pass's BSR matrix, and of each of its blocks. `group` is a row of its groups.

    >>> from blocksparse.lut import Window
    >>> found = block_row(Plan([([0, 9], range(8, 11))], Window(1).on(4)), row=1)
    >>> found["result_channels"], [block["source_channels"] for block in found["blocks"]]
    ([8, 9, 10], [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9]])
    """
    if pass_name not in PASSES:
        raise ValueError(f"pass must be one of {', '.join(PASSES)}, got {pass_name!r}")
    if order not in ORDERS:
        raise ValueError(f"order must be one of {', '.join(ORDERS)}, got {order!r}")
    found = matrix(read_columns(plan), CHANNEL_PREFIX[pass_name], order)
    if found is None:
        raise ValueError(f"the plan leaves out the BSR matrix of {pass_name} in {order} order, since it is too large")
    row = integer("block row", row, 0, int(found.groups["row_count"].sum()) - 1)
    first_rows = found.groups["first_row"]
    number = int(np.argmax(np.where(first_rows <= row, first_rows, -1)))
    group = row_of(found.groups, number)
    columns = found.columns[group["first_column"] :][: group["column_count"]]
    sources = _channels_by_lane(found.source_places)
    return {
        "pass": pass_name,
        "order": order,
        "block_row": row,
        "group": number,
        "result_channels": _listed(_channels_by_lane(found.result_places)[row]),
        "blocks": [{"column": column, "source_channels": _listed(sources[column])} for column in columns.tolist()],
    }


def _channels_by_lane(places: Ints) -> Ints:
    channels = np.full((places.max() // EDGE + 1, EDGE), -1, np.int64)
    channels.flat[places] = np.arange(len(places))
    return channels


def _listed(lanes: Ints) -> list[int]:
    return [channel for channel in lanes.tolist() if channel >= 0]
