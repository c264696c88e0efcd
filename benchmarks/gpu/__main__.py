"""Times the core's CUDA kernels beside PyTorch on cuDNN with autotuning, channels last, after checking each."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import torch

from blocksparse.core import cuda_architectures

from ..layers import SUITES, Layer
from . import ceilings, contest, report
from .case import Case
from .device import Device, add_device_options, start_device
from .results import Entry

_DTYPES = ("float16", "bfloat16")
# Cases differ widely in their number of peers, so one may take this many times an even share of the time left.
_LARGEST_SHARE = 3


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[Layer]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, default="main")
    add("--layers", nargs="+", metavar="NAME", help="only these layers of the suite")
    add("--batch", type=int, default=128, help="default: 128")
    add("--dtypes", nargs="+", choices=_DTYPES, default=_DTYPES)
    add("--every-kernel", action="store_true", help="also time each pass on each forced kernel, for tuning")
    add("--seconds", type=float, default=math.inf, help="start nothing after this long, and list what is left out")
    add("--json", type=Path, metavar="FILE", help="rewritten after each layer")
    add_device_options(parser)
    options = parser.parse_args(arguments)
    if options.batch < 1:
        parser.error(f"--batch must be 1 or more, got {options.batch}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write {options.json}: expected a file in a folder that exists")
    layers = {layer.name: layer for layer in SUITES[options.suite]()}
    if unknown := [name for name in options.layers or () if name not in layers]:
        parser.error(f"the suite {options.suite} has no layer {unknown[0]!r}; it has {', '.join(layers)}")
    return options, [layers[name] for name in dict.fromkeys(options.layers or layers)]


def run(options: argparse.Namespace, layers: list[Layer], device: Device) -> report.Report:
    deadline = time.monotonic() + options.seconds
    torch.manual_seed(0)
    limits = {dtype: ceilings.measure(device, dtype) for dtype in options.dtypes}
    setting = {"gpu": device.name, "batch": options.batch, "suite": options.suite, "code": cuda_architectures()}
    setting |= device.versions()
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    for dtype, (bandwidth, flops) in limits.items():
        print(
            f"Measured ceilings, {dtype}: copy {bandwidth / 1e12:.2f} TB/s, matrix product {flops / 1e12:.0f} TFLOP/s"
        )
    print(report.HEADER, flush=True)
    setting["ceilings"] = {dtype: limit._asdict() for dtype, limit in limits.items()}

    results = report.Report(setting, len(layers))
    cases = [(layer, dtype) for dtype in limits for layer in layers]
    for done, (layer, dtype) in enumerate(cases):
        name, now = f"{layer.name} {dtype}", time.monotonic()
        if now >= deadline:
            results.cases[name] = Entry(skipped="out of time")
        else:
            own_deadline = min(deadline, now + _LARGEST_SHARE * (deadline - now) / (len(cases) - done))
            try:
                case = Case(device, layer, options.batch, dtype)
                _run_case(case, limits[dtype], own_deadline, options.every_kernel, results)
            except Exception as failure:  # the other layers may still run
                results.cases[name] = Entry(failure=f"{type(failure).__name__}: {failure}")
        if options.json:
            options.json.write_text(json.dumps(results.document(), indent=2) + "\n")
    return results


def _run_case(case: Case, limit: ceilings.Ceilings, deadline: float, every_kernel: bool, into: report.Report) -> None:
    outcomes = contest.hold(case, limit, deadline)
    into.outcomes += outcomes
    print(*map(report.row, outcomes), sep="\n", flush=True)
    if every_kernel:
        trials = contest.try_every_kernel(case)
        into.trials += trials
        print(*map(report.trial_row, trials), sep="\n", flush=True)


def main(arguments: list[str]) -> int:
    options, layers = parse(arguments)
    results = run(options, layers, start_device(options))
    sections = {"Summary": results.summary_lines(), "Left out": results.skipped(), "Failed": results.failures()}
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}:", *lines, sep="\n  ")
    return int(bool(results.failures()) or not results.outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
