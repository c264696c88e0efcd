"""Seeded random maps and geometry, and a check of one pass on any back end."""

import ml_dtypes
import numpy as np

from blocksparse.lut import ChannelMap, Plan, Window
from tests.guarded import guarded
from tests.oracle import answer, assert_close

PASSES = ("fprop", "bprop", "updat")
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float64": np.float64}

# One either side of the sizes of vectors, tiles and panels.
_CHANNEL_COUNTS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130)


def random_map(rng):
    inputs, outputs = (int(count) for count in rng.choice(_CHANNEL_COUNTS, 2))
    block = tuple(int(size) for size in rng.choice([1, 2, 3, 4, 8, 16, 24], 2))
    groups = int(rng.integers(1, min(inputs, outputs, 9) + 1))
    match rng.integers(7):
        case 0:
            return ChannelMap.grouped(inputs, outputs, groups)
        case 1:
            return ChannelMap.shuffled(inputs, outputs, groups)
        case 2:
            return ChannelMap.banded(inputs, outputs, block)
        case 3:
            return ChannelMap.depthwise(inputs, int(rng.integers(1, 3)))
        case 4:
            mask = rng.random((-(-inputs // block[0]), -(-outputs // block[1]))) < rng.random()
            mask.flat[rng.integers(mask.size)] = True
            return ChannelMap.from_mask(mask, block, inputs, outputs)
    blocks = [[rng.permutation(size)[: rng.integers(1, size + 1)] for size in (inputs, outputs)] for _ in range(groups)]
    return ChannelMap(blocks, inputs, outputs)


def random_geometry(rng):
    rank = int(rng.integers(1, 4))
    largest = {1: 300, 2: 20, 3: 8}[rank]
    while True:
        filter_size = rng.choice([1, 2, 3, 3, 4, 5] if rank < 3 else [1, 2, 3], rank)
        strides = rng.choice([1, 1, 2, 2, 3, 7], rank) if rng.random() < 0.5 else 1
        dilations = rng.choice([1, 2, 3, 11], rank) if rng.random() < 0.3 else 1
        padding = ["valid", "same", "same", "half", "causal", rng.integers(-3, 6, (rank, 2))][rng.integers(6)]
        output_size = rng.integers(1, largest, rank) if rng.random() < 0.1 else None
        try:
            return Window(filter_size, strides, dilations, padding).on(rng.integers(1, largest + 1, rank), output_size)
        except ValueError:  # the filter does not fit
            continue


def random_plan(rng):
    return Plan(random_map(rng), random_geometry(rng))


def make_plan(channel_map, filter_size, image_size, padding="same", **window):
    return Plan(channel_map, Window(filter_size, padding=padding, **window).on(image_size))


def check_pass(core_plan, pass_name, rng, dtype="float32", batch=2, channels_last=True, fused=False, **options):
    """Runs a pass on random data into a poisoned result, holds it to the float64 answer, and returns it."""
    term_error, is_winograd = options.pop("term_error", 0.0), options.pop("is_winograd", False)
    is_normwise = options.pop("is_normwise", False)
    source_shape, operand_shape, result_shape = core_plan.shapes(pass_name, batch, channels_last=True)
    source, operand = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in (source_shape, operand_shape))
    want = answer(core_plan.plan, pass_name, source, operand)
    magnitude = answer(core_plan.plan, pass_name, np.abs(source), np.abs(operand))
    if fused and pass_name != "updat":
        bias = rng.standard_normal(result_shape[-1]).astype(DTYPES[dtype])
        options |= {"bias": guarded(bias), "relu": True}
        want, magnitude = np.maximum(want + bias.astype(np.float64), 0), magnitude + np.abs(bias.astype(np.float64))
    if is_normwise:
        magnitude = np.full_like(magnitude, magnitude.max(initial=0))
    if is_winograd:  # the error of an element is on the scale of its neighbours
        magnitude, term_error = np.full_like(magnitude, np.abs(want).max()), term_error or 1e-5

    def laid_out(array):
        return guarded(array if channels_last or array.ndim == 1 else np.moveaxis(array, -1, 1))

    out = laid_out(np.full(result_shape, np.nan, DTYPES[dtype]))
    core_plan.run(pass_name, laid_out(source), laid_out(operand), channels_last=channels_last, out=out, **options)
    assert_close(out, laid_out(want), laid_out(magnitude), term_error)
    return out
