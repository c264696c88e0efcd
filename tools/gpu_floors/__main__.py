"""Prints each layer's bounds, and fails if one misses its target. A run of all layers rewrites docs/gpu-floors.md."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.gpu.work import RESULTS, least_bytes
from benchmarks.layers import SUITES, Layer, main_layers
from blocksparse.core import _c_api

from .bounds import BYTES_PER_SECOND, FLOPS_PER_SECOND, Bound, bound_of
from .machine_code import MachineCode

_PAGE = Path(__file__).parents[2] / "docs" / "gpu-floors.md"
_TABLE = re.compile(r"^\| Layer \| GFLOP \|.*\n(\|.*\n)*", re.MULTILINE)
_HEAD = ["Layer", "GFLOP", "MB", "Floor, µs", "Set by", "Forward", "Input gradient", "Filter gradient"]
_BATCH = 128
_LARGEST_RATIO = 1.5


def main() -> int:
    layers = {layer.name: layer for suite in SUITES.values() for layer in suite()}
    parser = argparse.ArgumentParser(prog="make gpu-floors", description=__doc__)
    parser.add_argument("--shim", type=Path, required=True, help="the core, built for the host")
    parser.add_argument("--compiled", type=Path, required=True, help="the core, built for sm_90")
    parser.add_argument("--layers", nargs="+", choices=layers, metavar="NAME", help="from benchmarks/layers.py")
    options = parser.parse_args()
    _c_api.CORE_LIBRARY, code = options.shim.resolve(), MachineCode(options.compiled)

    rows, misses = [_HEAD, ["---"] * len(_HEAD)], []
    for name in options.layers or [*(layer.name for layer in main_layers()), "depthwise", "depthwise5x5"]:
        rows.append(_floor_cells(layers[name]))
        for result in RESULTS["step"]:
            bound = bound_of(layers[name], _BATCH, result, code)
            print(f"{name}, {bound.choice}\n    {_describe(bound)}", flush=True)
            rows[-1].append(f"{bound.ratio:.2f}×, {bound.busiest_unit}")
            if bound.ratio > _LARGEST_RATIO or bound.bank_conflicts:
                misses.append(f"{name}, {result}: {_describe(bound)}")
    if not options.layers:
        table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
        _PAGE.write_text(_TABLE.sub(lambda _: table, _PAGE.read_text()))
    if misses:
        print(f"Over {_LARGEST_RATIO} times the floor, or with bank conflicts:", *misses, sep="\n", file=sys.stderr)
    return bool(misses)


def _floor_cells(layer: Layer) -> list[str]:
    flops, least = layer.flops * _BATCH, least_bytes(layer, _BATCH, "y")
    seconds, unit = max((flops / FLOPS_PER_SECOND, "tensor cores"), (least / BYTES_PER_SECOND, "memory"))
    return [layer.name, f"{flops / 1e9:.1f}", f"{least / 1e6:.0f}", f"{seconds * 1e6:.1f}", unit]


def _describe(bound: Bound) -> str:
    units = ", ".join(f"{unit} {seconds / bound.floor_seconds:.2f}" for unit, seconds in bound.seconds_of_units.items())
    return (
        f"{bound.ratio:.2f} times {bound.floor_seconds * 1e6:.1f} µs ({units}); {bound.bank_conflicts} bank conflicts"
    )


if __name__ == "__main__":
    sys.exit(main())
