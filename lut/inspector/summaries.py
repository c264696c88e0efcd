"""The facts of a plan, as data that JSON can hold."""

import math
from collections import Counter
from typing import Any

import numpy as np

from ..image_tables import TILE_POSITIONS
from ..layouts import LAYOUTS
from ..plan import Plan
from .bsr import matrix_facts
from .tables import CHANNEL_PREFIX, IMAGE_PREFIX, PASSES, Columns, read_columns, table

_FULL_TILE_CHANNELS = 8  # the rows of a register tile, and an edge of a tensor core's matrix
_MEMORY_BOUND_WEIGHTS = 64


def summary(plan: Plan, batch: int = 8) -> dict[str, Any]:
    """Sizes, the work of each pass, tables, kernels and advice. `batch` matters to the choice of kernels alone."""
    channel_map, geometry, tables = plan.channel_map, plan.geometry, read_columns(plan)
    dense_weights = channel_map.in_channels * channel_map.out_channels * geometry.taps
    sizes = Counter(zip(channel_map.input_counts.tolist(), channel_map.output_counts.tolist(), strict=True))
    routes: dict[str, list[int]] = {}
    for block in range(len(channel_map)):
        routes.setdefault(plan.routing.reason(block), []).append(block)
    facts = {
        "in_channels": channel_map.in_channels,
        "out_channels": channel_map.out_channels,
        "blocks": len(channel_map),
        "block_sizes": [{"inputs": c, "outputs": k, "count": count} for (c, k), count in sizes.most_common()],
        "density": channel_map.density,
        "shared_inputs": int((np.bincount(channel_map._inputs.channels) > 1).sum()),
        "shared_outputs": int((np.bincount(channel_map._outputs.channels) > 1).sum()),
        "unconnected_inputs": np.flatnonzero(channel_map.fan_out == 0).tolist(),
        "unconnected_outputs": np.flatnonzero(channel_map.fan_in == 0).tolist(),
        "filter_size": list(geometry.filter_size),
        "input_size": list(geometry.input_size),
        "output_size": list(geometry.output_size),
        "weights": plan.weight_count,
        "dense_weights": dense_weights,
        "flops": 2 * plan.weight_count * math.prod(geometry.output_size),
        "dense_flops": 2 * dense_weights * math.prod(geometry.output_size),
        "passes": {name: _work(plan, tables, name) | _kernels(plan, name, batch) for name in PASSES},
        "bsr": matrix_facts(tables),
        "tables": {name: _size(name, columns) for name, columns in tables.items()},
        "magic": {name: table(plan, name) for name in tables if "magic" in name},
        "headroom": [
            {"field": f"{name}.{field}", "largest": int(tables[name][field].max(initial=0)), "limit": 0xFFFF}
            for name in tables
            for word in LAYOUTS[name].words
            if isinstance(word, tuple)
            for field in word
        ],
        "gpu_routes": [{"reason": reason, "blocks": blocks} for reason, blocks in routes.items()],
    }
    return facts | {"advice": _advice(facts)}


def _size(name: str, columns: Columns) -> dict[str, int]:
    rows = len(next(iter(columns.values())))
    return {"rows": rows, "bytes": 4 * rows * len(LAYOUTS[name].words)}


def _work(plan: Plan, tables: dict[str, Columns], name: str) -> dict[str, Any]:
    grid, axes = tables[f"{name}_grid"], tables[f"{IMAGE_PREFIX[name]}_axes"]
    results = tables[f"{CHANNEL_PREFIX[name]}_grid"]["result_count"][grid["item"] if name == "updat" else slice(None)]
    work = results * grid["feed_count"]
    padded = -(-results // _FULL_TILE_CHANNELS) * _FULL_TILE_CHANNELS * grid["feed_count"]
    tiles, phases = len(tables[f"{IMAGE_PREFIX[name]}_tiles"]["tile"]), math.prod(axes["result_step"].tolist())
    samples = int(axes["tile_samples"][0])
    return {
        "items": len(work),
        "tiles": tiles,
        "phases": phases,
        "tile_shape": axes["tile_length"][-plan.geometry.rank :].tolist(),
        "tile_samples": samples,
        "useful_channel_lanes": float(work.sum() / padded.sum()),
        "useful_position_lanes": math.prod(axes["result_size"].tolist()) * samples / (tiles * phases * TILE_POSITIONS),
        "load_balance": float(work[work > 0].mean() / work.max()),
    }


def _kernels(plan: Plan, name: str, batch: int) -> dict[str, str | None]:
    """For channels last: float32 on this CPU and float16 on an H100. None where the core is not built."""
    from ...core import CorePlan

    try:
        core_plan = CorePlan(plan)
    except ImportError:
        return {"cpu_kernel": None, "gpu_kernel": None}
    return {
        "cpu_kernel": core_plan.explain(name, batch=batch, dtype="float32"),
        "gpu_kernel": core_plan.explain_cuda(name, batch=batch, dtype="float16").text,
    }


def _advice(facts: dict[str, Any]) -> list[str]:
    advice = []
    for name, side, use in (("fprop", "outputs", "forward pass"), ("bprop", "inputs", "input gradient")):
        if (fraction := facts["passes"][name]["useful_channel_lanes"]) < 0.7:
            advice.append(
                f"The {use} fills {fraction:.0%} of its channel lanes. Give each block a multiple of "
                f"{_FULL_TILE_CHANNELS} {side}, and line up the edges of blocks that overlap."
            )
    if (each := facts["weights"] / facts["out_channels"]) < _MEMORY_BOUND_WEIGHTS:
        advice.append(
            f"With {each:.0f} weights for each output, memory bounds this layer: larger blocks cost little more time."
        )
    if facts["density"] > 0.6 and facts["blocks"] > 1:
        advice.append(f"At density {facts['density']:.0%} there is little to save: one dense block may be as fast.")
    if facts["passes"]["fprop"]["load_balance"] < 0.3:
        advice.append("A few outputs have most of the work. Spread the blocks more evenly over the outputs.")
    if count := len(facts["unconnected_outputs"]):
        advice.append(
            f"{count} of the outputs are in no block and hold only their bias. Connect them, or leave them out."
        )
    return advice
