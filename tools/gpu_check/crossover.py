"""Measures the block width from which cuDNN beats our kernels, which is what `CudnnRule` estimates."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blocksparse.core import CorePlan, DeviceArray, _c_api, cudnn_version, last_cudnn_report
from blocksparse.lut import ChannelMap, CudnnRule, Plan, Window

# Each kind of map, under the threshold that it bears on.
_MAPS = {"min_channels": ChannelMap.grouped, "min_copied_channels": ChannelMap.shuffled}
_FILTER_SIZES = (1, 3)
_ROUNDS = 3


class Point(NamedTuple):
    """The seconds of the three passes together."""

    threshold: str
    filter_size: int
    width: int
    weights: int
    own_seconds: float
    cudnn_seconds: float


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.crossover", description=__doc__)
    add = parser.add_argument
    add("--widths", nargs="+", type=int, default=[32, 64, 128, 256, 512], help="of the blocks")
    add("--channels", type=int, default=1024, help="of the layer; default: 1024")
    add("--batch", type=int, default=64, help="default: 64")
    add("--size", type=int, default=28, help="of the square image; default: 28")
    add("--repeats", type=int, default=10, help="calls between two waits; default: 10")
    add("--json", type=Path, metavar="FILE")
    add("--core-library", type=Path, metavar="FILE", help="another build of the core")
    options = parser.parse_args(arguments)
    if min(options.channels, options.batch, options.size, options.repeats, *options.widths) < 1:
        parser.error("sizes and counts must be 1 or more")
    if any(options.channels % width for width in options.widths):
        parser.error(f"each of --widths must divide --channels, {options.channels}, got {options.widths}")
    return options


def random_array(*shape: int) -> DeviceArray:
    return DeviceArray.from_numpy(np.resize(np.random.default_rng(0).standard_normal(99_991).astype(np.float16), shape))


def step_seconds(plan: CorePlan, images: list[DeviceArray], repeats: int, on_cudnn: bool) -> float:
    """Includes the host's work where the GPU has to wait for it, as it would in training."""
    inputs, gradient, result = images
    weights = random_array(plan.plan.weight_count)
    # Untimed, the routes run whether or not they are the fastest.
    options: dict[str, Any] = {"workspace_byte_limit": 2**40 if on_cudnn else 0, "deterministic": on_cudnn}
    passes = [
        plan.bind("fprop", inputs, weights, out=result, **options),
        plan.bind("bprop", gradient, weights, out=result, **options),
        plan.bind("updat", inputs, gradient, **options),
    ]
    for call in passes:
        call()
        if on_cudnn and not last_cudnn_report().calls:
            raise RuntimeError(f"cuDNN did not run {plan.plan.channel_map}: {last_cudnn_report().text}")

    def now() -> float:
        _c_api.core().bs_cuda_synchronize(_c_api.CudaContext())
        return time.perf_counter()

    seconds = []
    for _ in range(_ROUNDS):
        start = now()
        for call in passes * repeats:
            call()
        seconds.append((now() - start) / repeats)
    return min(seconds)


def measure(options: argparse.Namespace) -> list[Point]:
    channels, size = options.channels, options.size
    images = [random_array(options.batch, size, size, channels) for _ in range(3)]
    points = []
    for threshold, make_map in _MAPS.items():
        for filter_size in _FILTER_SIZES:
            geometry = Window((filter_size, filter_size), padding="same").on((size, size))
            for width in sorted(set(options.widths)):
                plan = CorePlan(Plan(make_map(channels, channels, channels // width), geometry, CudnnRule(1, 1, 1)))
                own, cudnn = (step_seconds(plan, images, options.repeats, on_cudnn) for on_cudnn in (False, True))
                points.append(Point(threshold, filter_size, width, width**2 * geometry.taps, own, cudnn))
    return points


def crossover(points: list[Point]) -> Point | None:
    """The narrowest of points in order of width from which cuDNN always wins."""
    losses = [index for index, point in enumerate(points) if point.cudnn_seconds >= point.own_seconds]
    return next(iter(points[max(losses, default=-1) + 1 :]), None)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.core_library:
        _c_api.CORE_LIBRARY = options.core_library.resolve()
    try:
        version, points = cudnn_version(), measure(options)
    except (ImportError, RuntimeError) as problem:
        sys.exit(f"Cannot measure: {problem}")
    print(f"cuDNN {version}, float16, channels last, the three passes together. The rule is {CudnnRule()}")
    found: dict[str, Any] = {}
    for threshold, filter_size in dict.fromkeys(point[:2] for point in points):
        series = [point for point in points if point[:2] == (threshold, filter_size)]
        name, first = f"{threshold} at {filter_size}x{filter_size}", crossover(series)
        found[name] = first and first.width
        verdict = f"from {first.width} channels, or {first.weights} weights" if first else "at no width tried"
        ratios = ", ".join(f"{point.width}: {point.own_seconds / point.cudnn_seconds:.2f}" for point in series)
        print(f"{name}: cuDNN wins {verdict}. Our time over cuDNN's: {ratios}")
    if options.json:
        setting = {name: getattr(options, name) for name in ("channels", "batch", "size")} | {"cudnn": version}
        document = {"setting": setting, "crossovers": found, "points": [point._asdict() for point in points]}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
