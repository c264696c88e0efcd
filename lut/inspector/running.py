"""Runs a plan's three passes on random data, and holds them to the float64 reference."""

import math
import statistics
import time
from typing import Any

import numpy as np

from ..integers import integer
from ..plan import Plan
from .tables import PASSES

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3, "float64": 1e-12}


def run(
    plan: Plan, device: str = "cpu", batch: int = 8, dtype: str = "float32", repeats: int = 5
) -> list[dict[str, Any]]:
    """For each pass, channels last: the error relative to the reference's norm, the median time and GFLOP/s.

    "cuda" runs through PyCUDA and is timed with events. On the CPU the time includes the call from Python.
    """
    from ...core import CorePlan, _reference

    if device not in ("cpu", "cuda") or dtype not in TOLERANCES:
        raise ValueError(
            f"device must be cpu or cuda and dtype one of {', '.join(TOLERANCES)}, got {device!r}, {dtype!r}"
        )
    batch, repeats = integer("batch", batch), integer("repeats", repeats, 1, 100_000)
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 (gives NumPy the name)
    core_plan, generator = CorePlan(plan), np.random.default_rng(0)
    timed = _on_gpu(plan, repeats) if device == "cuda" else _on_cpu(core_plan, repeats)
    inputs, kernel, gradient = (
        generator.standard_normal(shape).astype(dtype) for shape in core_plan.shapes("fprop", batch)
    )
    flops = 2 * batch * plan.weight_count * math.prod(plan.geometry.output_size)

    def as_reference_takes(array: Any) -> Any:
        if array.ndim == 1:
            return array.astype(np.float64)
        return np.moveaxis(array.reshape(batch, *[1] * (5 - array.ndim), *array.shape[1:]), -1, 1).astype(np.float64)

    rows = []
    for name, arrays in zip(PASSES, [(inputs, kernel), (gradient, kernel), (inputs, gradient)], strict=True):
        result, seconds = timed(name, *arrays)
        operands = map(as_reference_takes, arrays if name == "updat" else arrays[::-1])
        want = getattr(_reference, name)(plan.channel_map, plan.geometry, *operands)
        error = float(np.linalg.norm(as_reference_takes(result) - want) / (np.linalg.norm(want) or 1))
        rows.append(
            {
                "pass": name,
                "error": error,
                "is_right": error <= TOLERANCES[dtype],
                "seconds": seconds,
                "gflops": flops / seconds / 1e9,
            }
        )
    return rows


def _on_cpu(core_plan: Any, repeats: int) -> Any:
    def timed(name: str, *arrays: Any) -> tuple[Any, float]:
        result, times = core_plan.run(name, *arrays), []
        for _ in range(repeats):
            start = time.perf_counter()
            core_plan.run(name, *arrays, out=result)
            times.append(time.perf_counter() - start)
        return result, statistics.median(times)

    return timed


def _on_gpu(plan: Plan, repeats: int) -> Any:
    from ...pycuda_runner import Runner

    runner = Runner(plan)

    def timed(name: str, source: Any, operand: Any) -> tuple[Any, float]:
        timing = runner.time(name, source, operand, repeats=repeats)
        return timing.result, timing.median_seconds

    return timed
