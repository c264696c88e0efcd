"""A block-sparse convolution as the stock convolution with zeros that an export holds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..lut import ChannelMap, Window

_MOST_WEIGHTS = 1 << 28


def fixed_padding(window: Window) -> tuple[tuple[int, int], ...] | None:
    """(before, after) for each axis, unless it depends on the image's size."""
    axes = zip(window.strides, window.dilated_size, strict=True)
    varies = window.padding == "same" and any(stride > 1 and span > 1 for stride, span in axes)
    return None if varies else window.padding_on(window.dilated_size)


class StockWeight:
    """Where a flat filter goes in a weight of ONNX's and PyTorch's shape, `(outputs, inputs of a group, *filter_size)`.

    Attributes:
        groups: The most equal groups within which the blocks lie.
    """

    def __init__(self, kernel_map: ChannelMap, filter_size: tuple[int, ...]) -> None:
        inputs, outputs = (side.astype(np.int64) for side in kernel_map.pair_channels())
        columns, rows = kernel_map.in_channels, kernel_map.out_channels
        most = math.gcd(rows, columns)
        self.groups = next(
            count
            for count in range(most, 0, -1)
            if most % count == 0 and np.array_equal(inputs * count // columns, outputs * count // rows)
        )
        width = columns // self.groups
        self.shape, self._cells = (rows, width, *filter_size), outputs * width + inputs % width
        if (size := math.prod(self.shape)) > _MOST_WEIGHTS:
            raise ValueError(
                f"an ONNX export holds dense kernels of up to {_MOST_WEIGHTS} weights, but one has {size}. "
                "Export a SavedModel with KERAS_BACKEND=tensorflow, which keeps its blocks"
            )

    def of(self, flat: NDArray[Any]) -> NDArray[Any]:
        """Zero outside the blocks, and the sum where they overlap."""
        weight = np.zeros((math.prod(self.shape[:2]), math.prod(self.shape[2:])), flat.dtype)
        np.add.at(weight, self._cells, flat.reshape(len(self._cells), -1))
        return weight.reshape(self.shape)

    def sources(self) -> NDArray[np.int32]:
        """For a filter that a graph computes: a table of its pairs, whose rows are to be gathered and added up.

        There is a column for each (output, input) of the weight. The index past the last pair stands for zeros.
        """
        order = np.argsort(self._cells, kind="stable")
        cells = self._cells[order]
        rows = np.arange(len(cells)) - np.searchsorted(cells, cells)
        table = np.full((rows.max() + 1, math.prod(self.shape[:2])), len(cells), np.int32)
        table[rows, cells] = order
        return table
