"""Seeded random maps and geometry, and a check of one pass on any back end."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from blocksparse.lut import ChannelMap, Plan, Window
from tests.guarded import guarded
from tests.oracle import ACTIVATIONS, answer, apply_epilogue, assert_close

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


# Maps whose unconnected channels lie apart, or whose outputs with the same inputs do.
GAPPED_MAPS = {
    "every other column": lambda size=8: ChannelMap.from_mask([[1, 0, 1, 0]], size),
    "the middle column": lambda size=8: ChannelMap.from_mask([[0, 1, 0]], size),
    "a block around another": lambda size=8: ChannelMap(
        [(range(size, 2 * size), [*range(size), *range(2 * size, 3 * size)]), (range(2 * size), range(size, 2 * size))]
    ),
}


def pruned_map(rng):
    """A map as pruning leaves it: tiles of any size, with empty rows and columns, gaps, and short last tiles."""
    # Most sizes are powers of two, which fill a vector or half of one.
    block = np.array([rng.choice([1, 2, 4, 8, 8, 16, 32]) if rng.random() < 0.7 else rng.integers(1, 41) for _ in "io"])
    if rng.random() < 0.5:
        block[0] = block[1]
    tiles = rng.integers(1, np.clip(128 // block, 3, 12) + 1)
    mask = rng.random(tiles) < rng.choice([0.1, 0.25, 0.25, 0.5, 0.9])
    if rng.random() < 0.3:  # outputs that lie apart and read the same inputs
        mask = mask[:, rng.integers(tiles[1], size=tiles[1])]
    if rng.random() < 0.5:
        mask[rng.random(tiles[0]) < 0.25] = False
        mask[:, rng.random(tiles[1]) < 0.25] = False
    mask.flat[rng.integers(mask.size)] = True
    missing = rng.integers(block) * (rng.random(2) < 0.3)
    channel_map = ChannelMap.from_mask(mask, block, *(tiles * block - missing))
    if rng.random() < 0.75:
        return channel_map
    # The same pairs in the fewest blocks, as a lossless conversion finds them.
    kernel = np.zeros((1, channel_map.in_channels, channel_map.out_channels))
    kernel[0][channel_map.pair_channels()] = 1
    return ChannelMap.from_kernel(kernel)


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


class Epilogue(NamedTuple):
    """The parts of activation(scale * sum + bias + residual) that a check asks for."""

    scale: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    wide_vectors: bool = False  # scale and bias have the type of the sums, as those of a folded batch norm do

    def draw(self, rng, shape, dtype):
        """Random values of the parts for a channels-last result, as keywords of `CorePlan.run`."""
        vector_type = np.float32 if self.wide_vectors and dtype != "float64" else DTYPES[dtype]
        parts = {
            "scale": (shape[-1], vector_type),
            "bias": (shape[-1], vector_type),
            "residual": (shape, DTYPES[dtype]),
        }
        drawn = {
            name: rng.standard_normal(size).astype(to) for name, (size, to) in parts.items() if getattr(self, name)
        }
        if self.activation == "leaky_relu":
            drawn["negative_slope"] = float(rng.choice([0.01, 0.2, -0.5, 1.25]))
        return drawn | ({"activation": self.activation} if self.activation else {})


def random_epilogue(rng):
    scale, bias, residual, wide_vectors = (rng.random(4) < 0.6).tolist()
    return Epilogue(scale, bias, residual, [*ACTIVATIONS][rng.integers(len(ACTIVATIONS))], wide_vectors)


def check_pass(core_plan, pass_name, rng, dtype="float32", batch=2, channels_last=True, fused=False, **options):
    """Runs a pass on random data into a poisoned result, holds it to the float64 answer, and returns it.

    `fused` is an `Epilogue`, or true for a bias and a ReLU. The filter gradient takes neither.
    """
    term_error, is_winograd = options.pop("term_error", 0.0), options.pop("is_winograd", False)
    is_normwise = options.pop("is_normwise", False)

    def laid_out(array):
        return guarded(array if channels_last or array.ndim == 1 else np.moveaxis(array, -1, 1))

    source_shape, operand_shape, result_shape = core_plan.shapes(pass_name, batch, channels_last=True)
    source, operand = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in (source_shape, operand_shape))
    want = answer(core_plan.plan, pass_name, source, operand)
    if is_winograd:  # the error of an element is on the scale of its neighbours
        magnitude, term_error = np.full_like(want, np.abs(want).max(initial=1)), term_error or 1e-5
    else:
        magnitude = answer(core_plan.plan, pass_name, np.abs(source), np.abs(operand))
    if fused and pass_name != "updat":
        epilogue = fused if isinstance(fused, Epilogue) else Epilogue(bias=True, activation="relu")
        parts = epilogue.draw(rng, result_shape, dtype)
        want, magnitude = apply_epilogue(want, magnitude, **parts)
        options |= {name: laid_out(part) if isinstance(part, np.ndarray) else part for name, part in parts.items()}
    if is_normwise:
        magnitude = np.full_like(magnitude, magnitude.max(initial=0))

    out = laid_out(np.full(result_shape, np.nan, DTYPES[dtype]))
    core_plan.run(pass_name, laid_out(source), laid_out(operand), channels_last=channels_last, out=out, **options)
    assert_close(out, laid_out(want), laid_out(magnitude), term_error)
    return out
