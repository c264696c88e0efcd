"""Runs a pass on the shim while it counts, and turns the counts into times."""

import ctypes
import itertools
import json
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from benchmarks.gpu.work import core_call, least_bytes, plan_of
from benchmarks.layers import Layer
from blocksparse.core import CorePlan, DeviceArray, UnavailableError, _c_api, force_cuda_kernel, last_cuda_choice

from .machine_code import MachineCode, kernel_name

# NVIDIA's figures for the H100 SXM. At this clock, 132 multiprocessors reach that rate of 16-bit products.
FLOPS_PER_SECOND = 989e12
BYTES_PER_SECOND = 3.35e12
_CYCLES_PER_SECOND = 1.83e9
_CYCLES_PER_PRODUCT = 4  # of one tensor core, for 16x8x16
_SECTOR_BYTES = 32
_LINK_BYTES_PER_CYCLE = 64  # between a multiprocessor and the second-level cache
_CACHE_BYTES_PER_CYCLE = 5120
# What the shim counts in a round, in its order. The first that a round has tells which loop it is.
_OPCODES = ("HMMA", "LDGSTS", "STG", "LDG")


@dataclass(frozen=True)
class Bound:
    choice: str
    floor_seconds: float
    seconds: float  # each launch takes as long as its busiest unit, and launches do not overlap
    seconds_of_units: dict[str, float]
    bank_conflicts: int

    @property
    def ratio(self) -> float:
        return self.seconds / self.floor_seconds

    @property
    def busiest_unit(self) -> str:
        return max(self.seconds_of_units, key=self.seconds_of_units.__getitem__)


def bound_of(layer: Layer, batch: int, result: str, code: MachineCode) -> Bound:
    """Of the cost model's choice, or of the forced kernel. The loaded core must be the shim's."""
    least = least_bytes(layer, batch, result)
    launches = count_launches(layer, batch, result)
    if sum(launch["memory_sectors"] for launch in launches) * _SECTOR_BYTES < least / 2:
        raise ValueError(f"the shim does not count the accesses of {last_cuda_choice()}")
    seconds = [_seconds_of_units(launch, code) for launch in launches]
    return Bound(
        last_cuda_choice(),
        max(layer.flops * batch / FLOPS_PER_SECOND, least / BYTES_PER_SECOND),
        sum(max(own.values()) for own in seconds),
        {unit: sum(own[unit] for own in seconds) for unit in seconds[0]},
        sum(launch["bank_conflicts"] for launch in launches),
    )


def bounds_of_other_kinds(layer: Layer, batch: int, result: str, code: MachineCode) -> Iterator[Bound]:
    """Of the cheapest candidate of each other kind that the chosen kernel has. The tuner times these first."""
    plan, pass_name = CorePlan(plan_of(layer)), core_call(layer, result)[0]
    kernel, kinds = plan.explain_cuda(pass_name, batch=batch, dtype="float16").kernel, set[tuple[str, ...]]()
    try:
        for rank in itertools.count():
            force_cuda_kernel(f"{kernel}:{rank}")
            try:
                line = plan.explain_cuda(pass_name, batch=batch, dtype="float16").text
            except UnavailableError:
                return
            kind = tuple(re.findall(r"in \d+ rows|\d+ jobs|strips of \d+", line))
            if kinds and kind not in kinds:
                yield bound_of(layer, batch, result, code)
            kinds.add(kind)
    finally:
        force_cuda_kernel(None)


def count_launches(layer: Layer, batch: int, result: str) -> Any:
    shim, plan, pass_name = _c_api.core(), CorePlan(plan_of(layer)), core_call(layer, result)[0]
    shim.bs_shim_take_counts.restype = ctypes.c_char_p
    source, operand, out = (DeviceArray(shape, np.float16) for shape in plan.shapes(pass_name, batch))
    shim.bs_shim_set(b"counting", ctypes.c_int64(1))
    try:
        plan.run(pass_name, source, operand, out=out, deterministic=True, workspace_byte_limit=0)
    finally:
        shim.bs_shim_set(b"counting", ctypes.c_int64(0))
        counts = shim.bs_shim_take_counts()
    return json.loads(counts)


def _seconds_of_units(launch: Any, code: MachineCode) -> dict[str, float]:
    kernel, multiprocessors = code[_functions_of_shim()[launch["kernel"]]], launch["multiprocessors"]
    products, instructions = Counter[int](), Counter[int]()
    for scheduler, rounds in enumerate(rounds for own in multiprocessors for rounds in own["schedulers"]):
        for *counts, times in rounds:
            products[scheduler] += times * counts[0]
            instructions[scheduler] += times * kernel.round_length(
                *next(found for found in zip(_OPCODES, counts, strict=True) if found[1])
            )
    sectors = [own["sectors"] * _SECTOR_BYTES for own in multiprocessors]
    cycles = {
        "tensor cores": max(products.values()) * _CYCLES_PER_PRODUCT,
        "shared memory": max(own["wavefronts"] for own in multiprocessors),
        "issue": max(instructions.values()),
        "L2": max(max(sectors) / _LINK_BYTES_PER_CYCLE, sum(sectors) / _CACHE_BYTES_PER_CYCLE),
    }
    memory = launch["memory_sectors"] * _SECTOR_BYTES / BYTES_PER_SECOND
    return {unit: count / _CYCLES_PER_SECOND for unit, count in cycles.items()} | {"memory": memory}


@cache
def _functions_of_shim() -> dict[int, str]:
    listing = subprocess.check_output(["nm", "--demangle", "--defined-only", _c_api.CORE_LIBRARY], text=True)
    symbols = (line.split(" ", 2) for line in listing.splitlines())
    return {int(address, 16): kernel_name(name) for address, _, name in symbols}
