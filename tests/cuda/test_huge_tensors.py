"""Offsets past 2^31, in tensors that are zero but for their first and last positions."""

import functools
import math

import numpy as np
import pytest

from tests.cases import PASSES, make_plan
from tests.cuda.adapter import GpuPlan, Memory, on_kernels
from tests.cuda.shim import Shim
from tests.edge_cases import dense

SIZES = {"2^31 elements": (2**16, (32, 32)), "more in one sample": (1, (8200, 8192))}
each_case = pytest.mark.parametrize(
    ("pass_name", "channels_last"), [(name, last) for name in PASSES for last in (True, False)]
)


def zeros(size):
    memory = Memory(size)
    if not (Shim.is_loaded() and size > 2**30):  # which the shim maps lazily, as zeros
        piece = np.zeros(min(size, 2**26), np.uint8)
        for at in range(0, size, 2**26):
            memory.write(piece[: size - at], at)
    return memory


def ends(shape, channels_last):
    """The offset in bytes of every weight, or of every channel at the first position and then the last."""
    if len(shape) == 1:
        return 2 * np.arange(shape[0])
    channels = shape[-1 if channels_last else 1]
    first = np.arange(channels) * (1 if channels_last else math.prod(shape[2:]))
    return 2 * np.concatenate([first, math.prod(shape) - 1 - first[::-1]])


@functools.cache
def layer_on(image_size):
    return make_plan(dense(32, 1), (1, 1), image_size)


def check_both_ends(batch, image_size, pass_name, channels_last):
    plan = GpuPlan(layer_on(image_size))
    x, w, dy = np.arange(64).reshape(2, 32) % 7 + 1, np.arange(32) % 5 + 1, np.array([[2], [3]])
    *values, want = {"fprop": (x, w, x @ w), "bprop": (dy, w, dy * w), "updat": (x, dy, dy.T @ x)}[pass_name]
    *shapes, result_shape = plan.shapes(pass_name, batch, channels_last)
    tensors = [zeros(2 * math.prod(shape)) for shape in shapes]
    for memory, shape, own in zip(tensors, shapes, values, strict=True):
        for at, value in zip(ends(shape, channels_last).tolist(), own.flat, strict=True):
            memory.write(np.float16(value), at)

    call, result = plan.call(pass_name, "float16", channels_last, batch), Memory(2 * math.prod(result_shape))
    offsets = ends(result_shape, channels_last).tolist()
    for at in offsets:
        result.write(np.float16("nan"), at)
    plan.queue(call, *tensors, result, zeros(plan.scratch_bytes(call)))
    assert [result.read_into(np.empty((), np.float16), at).item() for at in offsets] == want.ravel().tolist()


@pytest.mark.large
@each_case
@pytest.mark.parametrize("size", SIZES)
@on_kernels("fma", "mma8")
def test_huge_tensors(kernel, size, pass_name, channels_last):
    if Shim.is_loaded():
        pytest.skip("needs a real GPU")
    check_both_ends(*SIZES[size], pass_name, channels_last)


@each_case
@pytest.mark.parametrize("size", [*SIZES.values(), (2**17 + 1, (32, 32))], ids=[*SIZES, "past 2^32"])
@on_kernels("fma", "mma8")
def test_the_first_and_last_blocks_of_huge_tensors(kernel, shim, size, pass_name, channels_last):
    shim.set(edge_blocks=4, multiprocessors=4096)  # which keeps the splits of the filter gradient short
    check_both_ends(*size, pass_name, channels_last)
