"""Prints each layer's bounds, and fails at a bank conflict. A full run rewrites docs/internals/gpu-floors.md."""

import argparse
import itertools
import re
import sys
from pathlib import Path

from benchmarks.gpu.work import RESULTS, least_bytes
from benchmarks.layers import SUITES, Layer, main_layers
from blocksparse.core import _c_api

from .bounds import BYTES_PER_SECOND, FLOPS_PER_SECOND, Bound, bound_of, bounds_of_other_kinds
from .machine_code import MachineCode

_PAGE = Path(__file__).parents[2] / "docs" / "internals" / "gpu-floors.md"
_TABLE = re.compile(r"^\| Layer \| GFLOP \|.*\n(\|.*\n)*", re.MULTILINE)
_HEAD = ["Layer", "GFLOP", "MB", "Floor, µs", "Set by", "Forward", "Input gradient", "Filter gradient"]
_BATCH = 128
_SEARCH_ABOVE = 1.5  # times the floor: counting is slow, so other kernels are tried only where there is much to gain
_MOST_KINDS = 6


def main() -> int:
    layers = {layer.name: layer for suite in SUITES.values() for layer in suite()}
    parser = argparse.ArgumentParser(prog="make gpu-floors", description=__doc__)
    parser.add_argument("--shim", type=Path, required=True, help="the core, built for the host")
    parser.add_argument("--compiled", type=Path, required=True, help="the core, built for sm_90")
    parser.add_argument("--layers", nargs="+", choices=layers, metavar="NAME", help="from benchmarks/layers.py")
    options = parser.parse_args()
    _c_api.CORE_LIBRARY, code = options.shim.resolve(), MachineCode(options.compiled)
    _c_api.core().bs_cuda_skip_checks(True)  # a counted launch skips its products, so it would fail its trial

    rows, bounds = [_HEAD, ["---"] * len(_HEAD)], []
    for name in options.layers or [*(layer.name for layer in main_layers()), "depthwise", "depthwise5x5"]:
        rows.append(_floor_cells(layers[name]))
        for result in RESULTS["step"]:
            bounds.append(bound_of(layers[name], _BATCH, result, code))
            first = best = _show(name, bounds[-1])
            if first.ratio > _SEARCH_ABOVE:
                for bound in itertools.islice(bounds_of_other_kinds(layers[name], _BATCH, result, code), _MOST_KINDS):
                    bounds.append(_show(name, bound))
                    best = bound if bound.ratio < best.ratio else best
            cell = f"{best.ratio:.2f}" + (f" ({first.ratio:.2f})" if best is not first else "")
            rows[-1].append(f"{cell}, {best.busiest_unit}")
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    print(table, end="")
    if not options.layers:
        _PAGE.write_text(_TABLE.sub(lambda _: table, _PAGE.read_text()))
    return any(bound.bank_conflicts for bound in bounds)


def _floor_cells(layer: Layer) -> list[str]:
    flops, least = layer.flops * _BATCH, least_bytes(layer, _BATCH, "y")
    seconds, unit = max((flops / FLOPS_PER_SECOND, "tensor cores"), (least / BYTES_PER_SECOND, "memory"))
    return [layer.name, f"{flops / 1e9:.1f}", f"{least / 1e6:.0f}", f"{seconds * 1e6:.1f}", unit]


def _show(name: str, bound: Bound) -> Bound:
    units = ", ".join(f"{unit} {seconds / bound.floor_seconds:.2f}" for unit, seconds in bound.seconds_of_units.items())
    print(f"{name}, {bound.choice}")
    print(f"    {bound.ratio:.2f} times the floor ({units}); {bound.bank_conflicts} bank conflicts", flush=True)
    return bound


if __name__ == "__main__":
    sys.exit(main())
