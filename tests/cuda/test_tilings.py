"""Each special case of the kernels' tilings. The numbers, which follow from the map, show that a layer reaches it."""

import re

import numpy as np
import pytest

from blocksparse.lut import ChannelMap
from blocksparse.lut.layouts import LAYOUTS
from tests.cases import PASSES, Epilogue, make_plan
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.edge_cases import dense

EPILOGUE = Epilogue(scale=True, bias=True, residual=True, activation="leaky_relu")


def rows_reading(*columns, size=8):
    """A map whose block rows have these block columns."""
    width = 1 + max(column for row in columns for column in row)
    return ChannelMap.from_mask([[column in row for row in columns] for column in range(width)], size)


def check(layer, batch=1):
    plan, rng = GpuPlan(layer, allow_tf32=True), np.random.default_rng(0)
    for pass_name in PASSES:
        plan.check(pass_name, rng, batch=batch, fused=EPILOGUE)
    plan.check("fprop", rng, "float32", batch, fused=EPILOGUE)
    return plan


def number(plan, pass_name, words):
    return int(re.search(rf"(\d+) {words}", plan.choice(pass_name, "float16", 1).text)[1])


# A kernel and a map, and the forward pass's merged blocks and row tiles. mma32 has 4 warp tiles of 4 block rows.
CHANNEL_CASES = {
    "rows with other columns merge": ("mma32", rows_reading([0], [1], [0, 2], [1]), 3, 1),
    "a warp tile is short of rows": ("mma32", rows_reading([0], [1], [0], [1], [2]), 3, 1),
    "a large group keeps to its own warp tile": ("mma32", rows_reading([0], [1], [1], [1], [0]), 3, 1),
    "a large group keeps to its own row tile": ("mma8", rows_reading([0], *[[1]] * 5, [0]), 7, 3),
    "a group takes several row tiles": ("mma16", dense(8, 72), 5, 2),
    "a row is empty": ("mma8", rows_reading([0], [], [1]), 2, 1),
    "a row tile is empty": ("mma8", rows_reading([0], *[[]] * 5), 1, 2),
    "row tiles run out of order": ("mma8", rows_reading(*[[16]] * 5, *[[0]] * 5), 10, 2),
    "the last row and column are short": ("mma8", dense(11, 13), 4, 1),
    "a column holds unconnected inputs": ("mma8", ChannelMap([([1, 6, 9], range(8))], 16), 2, 1),
    "a column repeats": ("mma16", ChannelMap([(range(8), range(16)), (range(4, 16), range(4))]), 3, 1),
    "small blocks of the map fill one block": ("mma8", rows_reading([0], [1], [1], [0], size=2), 1, 1),
    "sorting gathers scattered channels": ("mma8-sorted", ChannelMap.shuffled(32, 32, 4), 4, 1),
    "sorting leaves gaps": ("mma8-sorted", ChannelMap.grouped(15, 15, 3), 3, 1),
}


@pytest.mark.parametrize(
    ("kernel", "channel_map", "blocks", "row_tiles"), CHANNEL_CASES.values(), ids=CHANNEL_CASES, indirect=["kernel"]
)
def test_the_channels_of_the_tensor_core_kernels(kernel, channel_map, blocks, row_tiles):
    plan = check(make_plan(channel_map, 3, 6))  # an odd number of taps leaves an odd slice
    assert [number(plan, "fprop", words) for words in ("BSR blocks", "row tiles")] == [blocks, row_tiles]


# A filter size, an image size and a window, and the positions of the forward pass's tile and of its halo.
IMAGE_CASES = {
    "a full tile": ((3, 128), {}, 128, 130),
    "a tile of several samples without its last 16 positions": ((3, 37), {}, 3 * 37, 3 * 39),
    "a halo on two axes": (((3, 3), (7, 7)), {}, 2 * 7 * 7, 2 * 9 * 9),
    "a stride splits the halo": ((3, 256), {"strides": 2}, 128, 2 * 129),
    "taps far apart have a halo each": ((3, 528), {"dilations": 200, "padding": "valid"}, 128, 3 * 128),
    "some taps never land": ((3, 128), {"dilations": 200}, 128, 128),
    "a phase of the input gradient has no tap": ((1, 256), {"strides": 2}, 128, 128),
}


@pytest.mark.parametrize(("sizes", "window", "tile", "halo"), IMAGE_CASES.values(), ids=IMAGE_CASES)
@on_kernels("mma8")
def test_the_images_of_the_tensor_core_kernels(kernel, sizes, window, tile, halo):
    layer = make_plan(dense(8, 8), *sizes, **window)
    axes = LAYOUTS["mpq_axes"].unpack(layer.mpq_axes)
    assert axes["tile_length"].prod() * axes["tile_samples"][0] == tile
    assert number(check(layer, batch=2), "fprop", "positions") == halo


@on_kernels("mma8")
def test_the_filter_gradient_of_one_block_takes_several_thread_blocks(kernel):
    """A thread block has 8 warps of 10 slices."""
    assert number(check(make_plan(dense(8, 8), 81, 90)), "updat", "blocks") == 2


@pytest.mark.parametrize(("outputs", "lanes"), [(1, 1), (7, 8), (9, 16), (17, 32), (33, 64), (67, 64)])
@on_kernels("fma")
def test_each_width_of_an_item(kernel, outputs, lanes):
    """With 33 steps, one more than a round holds, and an item that nothing feeds."""
    plan = check(make_plan(ChannelMap([(range(11), range(outputs))], out_channels=outputs + 1), 3, 6))
    assert number(plan, "fprop", "lanes") == lanes
