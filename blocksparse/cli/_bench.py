"""Checks and times a model with and without our operators, on random inputs, and lists the slowest nodes."""

import argparse
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ._common import Outcome, positive

_LISTED_NODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="an ONNX file, which is compiled in memory unless it is compiled already")
    add("--against", type=Path, metavar="FILE", help="the original of a compiled file, to compare it with")
    add("--batch", type=positive, help="for a dynamic batch (1)")
    add("--shape", type=_shape, nargs="+", action="extend", default=[], metavar="NAME=1,3,640,640", help="of an input")
    add("--threads", type=positive, help="ONNX Runtime's own choice by default, which is one for each core")
    add("--seconds", type=_seconds, default=5.0, help="for all the timing (5)")


def run(options: argparse.Namespace) -> Outcome:
    from .. import onnx
    from ..onnx._comparison import compare, node_times, random_inputs
    from ..onnx._files import is_compiled, load
    from ..pruning._report import printable

    outline = load(options.model, weights=False)
    feeds = random_inputs(outline, options.batch, dict(options.shape))
    compiled, report = onnx.compile(options.model, verbose=False, return_report=True)
    stock = options.against or (None if is_compiled(outline) else options.model)
    if options.against:
        load(options.against, weights=False)  # for its errors, which are plainer than the runtime's
    with tempfile.TemporaryDirectory() as folder:  # past 2 GB, a model reaches the runtime only as files
        onnx.save(compiled, file := Path(folder, "compiled.onnx"))
        del compiled
        found = compare(stock, file, feeds, options.threads, options.seconds)
        nodes = node_times(file, feeds, options.threads)

    shapes = {name: list(feed.shape) for name, feed in feeds.items()}
    lines = [printable(f"Input {name}: {'×'.join(map(str, shape)) or 'a scalar'}") for name, shape in shapes.items()]
    lines.append(f"{report.converted} of {len(report.layers)} layers run on blocksparse's kernels.\n")
    if stock:
        lines += [
            f"ONNX Runtime alone  {found.stock_seconds * 1e3:9.2f} ms",
            f"With blocksparse    {found.seconds * 1e3:9.2f} ms, {found.speedup:.2f}× as fast",
            f"The outputs differ by {found.difference:.1e} of their norm.",
        ]
    else:
        lines.append(f"With blocksparse {found.seconds * 1e3:.2f} ms. To compare, give the original with --against.")
    total = sum(node.seconds for node in nodes) or 1
    lines.append(f"\n{'ms':>8}  Share  {'Operator':<20}Slowest nodes")
    for node in nodes[:_LISTED_NODES]:
        lines.append(
            printable(f"{node.seconds * 1e3:8.3f}  {node.seconds / total:5.1%}  {node.operator:<20}{node.name}")
        )

    figures: dict[str, Any] = {**asdict(found), "speedup": found.speedup} if stock else {"seconds": found.seconds}
    facts = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    facts |= {"shapes": shapes, "converted": report.converted, "nodes": list(map(asdict, nodes))}
    fault = "" if found.agrees else f"the outputs differ from the original's by {found.difference:.1e} of their norm"
    return Outcome("\n".join(lines), facts, fault)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"must be an input's name and its sizes, as in x=1,3,640,640, got {text!r}")
    return name, tuple(map(positive, sizes.split(",")))


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text!r}")
    return float(text)
