"""A convolution's patches at some positions, and the outputs that it should give for them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..lut import Window
from ._samples import Array


def patches(window: Window, images: Array, output_size: tuple[int, ...], places: tuple[Array, ...]) -> Array:
    """Rows of [tap][input], from channels-last images. `places` are the outputs' samples and positions."""
    before = np.array(window.padding_on(images.shape[1:-1]))[:, 0]
    lacking = np.maximum((np.array(output_size) - 1) * window.strides + window.dilated_size - images.shape[1:-1], 0)
    if before.any() or lacking.any():
        images = np.pad(images, [(0, 0), *zip(before, np.maximum(lacking - before, 0), strict=True), (0, 0)])
    windows: Any = sliding_window_view(images, window.dilated_size, tuple(range(1, images.ndim - 1)))
    taps = np.moveaxis(windows[..., *(slice(None, None, step) for step in window.dilations)], images.ndim - 1, -1)
    samples, *positions = places
    rows: Array = taps[samples, *(at * stride for at, stride in zip(positions, window.strides, strict=True))]
    return rows.reshape(len(samples), -1)


class Example(NamedTuple):
    """A batch, channels last."""

    images: Array  # as the pruned layers before this one give them
    sums: Array  # of the dense network
    residuals: tuple[Array, Array] | None  # dense and pruned


class Observations:
    """At about `count` positions of so many `batches`. Unless the layer `has_offsets`, the means count as zero.

    Attributes:
        rows: The patches, less their means.
        targets: Less their means. They also undo the residual's error, so that the sum comes out as it was.
        variances: Of the dense network's sums.
    """

    def __init__(
        self, window: Window, gains: Array, has_offsets: bool, examples: Iterable[Example], count: int, batches: int
    ) -> None:
        rng, most, filled = np.random.default_rng(0), math.ceil(count / batches), 0
        undoing, squares = gains / (gains**2 + (0.05 * np.mean(gains**2) or 1)), np.zeros((2, len(gains)))
        for images, sums, residuals in examples:
            places = np.unravel_index(np.sort(rng.permutation(math.prod(sums.shape[:-1]))[:most]), sums.shape[:-1])
            rows, own = patches(window, images, sums.shape[1:-1], places), sums[places]
            if not filled:
                all_rows, targets = (np.empty((most * batches, part.shape[1]), np.float32) for part in (rows, own))
            here = slice(filled, filled := filled + len(rows))
            all_rows[here] = rows
            targets[here] = own if residuals is None else own + (residuals[0][places] - residuals[1][places]) * undoing
            squares += own.sum(axis=0, dtype=np.float64), np.einsum("ij,ij->j", own, own, dtype=np.float64)

        self.rows: Array = all_rows[:filled]
        self.targets: Array = targets[:filled]
        self.input_means, self.target_means = (
            (own.mean(axis=0, dtype=np.float64) * has_offsets).astype(np.float32) for own in (self.rows, self.targets)
        )
        self.rows -= self.input_means
        self.targets -= self.target_means
        self.variances: Array = np.maximum(squares[1] / filled - (squares[0] / filled * has_offsets) ** 2, 0)
