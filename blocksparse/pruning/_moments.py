"""The means and covariances of a convolution's patches and of the outputs that it should give for them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ._samples import Array

_ROWS_AT_ONCE = 4096


class Patches(NamedTuple):
    """Where a convolution reads. `padding` is that before each axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]

    def at(self, images: Array, output_size: tuple[int, ...], places: tuple[Array, ...]) -> Array:
        """Rows of [tap][input], from channels-last images. `places` are the outputs' samples and positions."""
        spans = (np.array(self.size) - 1) * self.dilations + 1
        after = np.maximum((np.array(output_size) - 1) * self.strides + spans - self.padding - images.shape[1:-1], 0)
        if any(self.padding) or after.any():
            images = np.pad(images, [(0, 0), *zip(self.padding, after, strict=True), (0, 0)])
        windows: Any = sliding_window_view(images, tuple(spans), tuple(range(1, images.ndim - 1)))
        taps = np.moveaxis(windows[..., *(slice(None, None, step) for step in self.dilations)], images.ndim - 1, -1)
        samples, *positions = places
        rows: Array = taps[samples, *(at * stride for at, stride in zip(positions, self.strides, strict=True))]
        return rows.reshape(len(samples), -1)


class Example(NamedTuple):
    """A batch, channels last. `outputs` are the dense network's, and `targets` may also undo errors from elsewhere."""

    images: Array
    outputs: Array
    targets: Array


class Moments:
    """Over about `share` of the positions. Unless they are `centred`, the means count as zero."""

    def __init__(self, patches: Patches, examples: Iterable[Example], share: float, centred: bool) -> None:
        self._count, self._sums, self._origins = 0, list[Array](), list[Array]()
        rng, waiting = np.random.default_rng(0), list[list[Array]]()
        for images, outputs, targets in examples:
            total = math.prod(outputs.shape[:-1])
            chosen = np.sort(rng.permutation(total)[: math.ceil(share * total)])
            places = np.unravel_index(chosen, outputs.shape[:-1])
            waiting.append([patches.at(images, outputs.shape[1:-1], places), outputs[places], targets[places]])
            if sum(len(rows) for rows, *_ in waiting) >= _ROWS_AT_ONCE:
                self._add(waiting, centred)
        if waiting:
            self._add(waiting, centred)

        *means, squares, gram, cross = (total / self._count for total in self._sums)
        inputs, outputs, targets = (mean * centred for mean in means)
        self.gram: Array = (gram - np.outer(inputs, inputs)).astype(np.float32)
        self.cross: Array = (cross - np.outer(inputs, targets)).astype(np.float32)
        self.variances: Array = np.maximum(squares - outputs**2, 0)  # of the outputs
        self.input_means: Array = inputs + self._origins[0]
        self.target_means: Array = targets + self._origins[2]
        self._sums = []

    def _add(self, waiting: list[list[Array]], centred: bool) -> None:
        parts = [np.concatenate(own, dtype=np.float32) for own in zip(*waiting, strict=True)]
        waiting.clear()
        # Sums about a point near the mean lose no digits to it.
        self._origins = self._origins or [part.mean(axis=0) * centred for part in parts]
        for part, origin in zip(parts, self._origins, strict=True):
            part -= origin
        rows, outputs, targets = parts
        terms = [
            *(part.sum(axis=0, dtype=np.float64) for part in parts),
            np.square(outputs).sum(axis=0, dtype=np.float64),
        ]
        terms += [rows.T @ rows, rows.T @ targets]
        for total, term in zip(self._sums, terms, strict=False):
            total += term
        self._sums, self._count = self._sums or terms, self._count + len(rows)
