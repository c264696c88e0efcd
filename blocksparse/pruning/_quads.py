"""The blocks of the int8 kernels: four neighbouring inputs of one tap, for one output. Four such inputs are a quad.

A channel map cannot describe them, since it treats all taps alike. So they are the nonzeros of a dense kernel.
"""

import math
from collections.abc import Sequence

import numpy as np

from ._samples import Array
from ._tiles import Mask, Tiles, strongest

INT8_BLOCK = "int8"  # as the argument `block`
QUAD = 4

Block = tuple[int, ...] | str


def quad_tiles(weights: Array, inputs: int) -> Tiles:
    """Of weights that are ([tap][input], outputs)."""
    taps, channels = np.divmod(np.arange(len(weights)), inputs)
    return Tiles(taps * math.ceil(inputs / QUAD) + channels // QUAD, np.arange(weights.shape[1]))


def held_quads(weights: Array, inputs: int) -> Mask:
    """True for each weight of a block that is not all zeros."""
    tiles = quad_tiles(weights, inputs)
    return tiles.pairs(tiles.sums(np.abs(weights)) > 0)


def strongest_quads(layers: Sequence[tuple[Array, int]], density: float) -> list[Array]:
    """The weights of layers that share a budget, with zeros for the weakest blocks. Each comes with its inputs."""
    tiles = [quad_tiles(*own) for own in layers]
    energies = [own.sums(np.square(weights, dtype=float)) for own, (weights, _) in zip(tiles, layers, strict=True)]
    masks = strongest(energies, [own.sizes() for own in tiles], density * sum(weights.size for weights, _ in layers))
    return [weights * own.pairs(mask) for (weights, _), own, mask in zip(layers, tiles, masks, strict=True)]
