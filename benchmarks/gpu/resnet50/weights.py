"""Prunes the pretrained weights into a file that is small enough to take along: python -m ... FILE"""

import sys
from pathlib import Path

import numpy as np
from resnet50_weights import Array, Weights, load

from blocksparse.pruning._tiles import strongest

BLOCK, DENSITY = 16, 0.25


def block_energies(filter: Array) -> Array:
    """Inputs by outputs."""
    outputs, inputs = filter.shape[:2]
    blocks = np.square(filter, dtype=np.float64).reshape(outputs // BLOCK, BLOCK, inputs // BLOCK, -1)
    energies: Array = blocks.sum((1, 3)).T
    return energies


def pruned(weights: Weights) -> Weights:
    """Each convolution but the stem keeps its strongest blocks. Filters are rounded to float16."""
    result = Weights(weights)
    for name, array in weights.items():
        if array.ndim == 4 and array.shape[1] % BLOCK == 0:
            energies = block_energies(array)
            [mask] = strongest([energies], [np.ones_like(energies)], DENSITY * energies.size)
            array = np.where(mask.T.repeat(BLOCK, 0).repeat(BLOCK, 1)[..., None, None], array, 0)
        if array.ndim > 1:
            result[name] = array.astype(np.float16)
    return result


def read(path: Path) -> Weights:
    with np.load(path) as file:
        return Weights(file)


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], allow_pickle=False, **pruned(load(None)))
