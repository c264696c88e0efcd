"""Writes each layer's floor on an H100, beside what the core would do, into docs/gpu.md. Needs no GPU."""

import re
from pathlib import Path

from blocksparse.core import CorePlan

from ..layers import Layer, main_layers
from .work import RESULTS, core_call, least_bytes, plan_of

PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"

_BATCH = 128
# NVIDIA's figures for the H100 SXM: dense 16-bit products, and memory.
_FLOPS_PER_SECOND = 989e12
_BYTES_PER_SECOND = 3.35e12
_TABLE = re.compile(r"^\| Layer \| GFLOP \|.*\n(\|.*\n)*", re.MULTILINE)


def table() -> str:
    head = ["Layer", "GFLOP", "MB", "Floor, µs", "Bound by", "Forward", "Input gradient", "Filter gradient"]
    rows = ["| " + " | ".join(cells) + " |\n" for cells in [head, *map(_row, main_layers())]]
    return "".join([rows[0], "|---" * len(head) + "|\n", *rows[1:]])


def updated(page: str) -> str:
    text, count = _TABLE.subn(lambda _: table(), page)
    if count != 1:
        raise ValueError(f"expected one table of floors in {PAGE}, found {count}")
    return text


def _row(layer: Layer) -> list[str]:
    flops, least = layer.flops * _BATCH, least_bytes(layer, _BATCH, "y")
    seconds, bound = max((flops / _FLOPS_PER_SECOND, "arithmetic"), (least / _BYTES_PER_SECOND, "memory"))
    cells = [layer.name, f"{flops / 1e9:.1f}", f"{least / 1e6:.0f}", f"{seconds * 1e6:.1f}", bound]
    plan = CorePlan(plan_of(layer))
    for result in RESULTS["step"]:
        choice = plan.explain_cuda(core_call(layer, result)[0], batch=_BATCH, dtype="float16")
        cells.append(f"`{choice.kernel}` {choice.bytes / 1e6:.0f} MB, {choice.flops / flops:.1f}×")
    return cells


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
    print(table(), end="")
