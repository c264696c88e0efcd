"""The tables of an int8 convolution, whose blocks are 4 inputs × 1 output of one tap.

Four neighbouring input channels are a *quad*. A block is a quad at one tap, for one output.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .integers import Ints, integer, offsets
from .layouts import LAYOUTS
from .packing import deserialize, serialize

QUAD = 4
MAX_QUAD_TAPS = 1024  # a quad's taps lie side by side in the first-level cache, or near it
MAX_QUAD_INPUTS = QUAD << 16
# Sums have 32 bits, and an input lies at most 255 from its zero point.
MAX_WEIGHT_TOTAL = (2**31 - 1) // 255


@dataclass(frozen=True, eq=False)
class QuadBlocks:
    """Blocks are listed output by output, and then by quad and tap. One that is listed twice adds up.

    >>> weights = np.zeros((2, 8, 3), np.int8)
    >>> weights[1, 5, 2] = 7
    >>> blocks = QuadBlocks.of(weights)
    >>> blocks.counts.tolist(), blocks.quads.tolist(), blocks.taps.tolist(), blocks.weights.tolist()
    ([0, 1], [1], [2], [[0, 7, 0, 0]])
    """

    in_channels: int
    tap_count: int
    counts: Ints  # of each output's blocks
    quads: Ints
    taps: Ints
    weights: NDArray[np.int8]  # (blocks, 4)

    @classmethod
    def of(cls, weights: NDArray[Any], groups: int = 1) -> Self:
        """From integers of shape (outputs, inputs of a group, *filter_size). One beyond 8 bits takes several blocks."""
        if (
            weights.dtype.kind not in "iu"
            or weights.ndim < 3
            or not weights.size
            or len(weights) % integer("groups", groups)
        ):
            raise ValueError(
                f"weights must be integers of shape (outputs, inputs of a group, *filter_size) in {groups} groups, "
                f"got {weights.dtype} of shape {weights.shape}"
            )
        outputs, width, tap_count = *weights.shape[:2], math.prod(weights.shape[2:])
        if tap_count > MAX_QUAD_TAPS or width * groups > MAX_QUAD_INPUTS:
            raise ValueError(
                f"int8 takes at most {MAX_QUAD_TAPS} taps and {MAX_QUAD_INPUTS} inputs, "
                f"got {tap_count} and {width * groups}"
            )
        if max(int(weights.max()), -int(weights.min())) > 255:
            raise ValueError("int8 weights must lie within 255 of their zero point")
        filters = weights.reshape(outputs, width, tap_count).astype(np.int16)
        if (total := int(np.abs(filters).sum((1, 2), dtype=np.int64).max())) > MAX_WEIGHT_TOTAL:
            raise ValueError(f"the sizes of one output's weights add up to {total}, so its sum could pass 32 bits")

        # A group may start within a quad.
        first_quads, skews = np.divmod(np.arange(outputs) // (outputs // groups) * width, QUAD)
        spread = np.zeros((outputs, -(-(width + skews.max()) // QUAD) * QUAD, tap_count), np.int16)
        for skew in np.unique(skews):
            spread[skews == skew, skew : skew + width] = filters[skews == skew]
        blocks = np.ascontiguousarray(spread.reshape(outputs, -1, QUAD, tap_count).swapaxes(2, 3))
        rows, quads, taps = np.nonzero(is_used := blocks.view(np.int64)[..., 0] != 0)
        rest, parts, owners = blocks[is_used], [], [np.arange(len(rows))]
        while True:
            parts.append(rest.clip(-128, 127))
            if not (is_left := (rest := rest - parts[-1]).view(np.int64)[:, 0] != 0).any():
                break
            rest = rest[is_left]
            owners.append(owners[-1][is_left])
        order = np.argsort(owner := np.concatenate(owners), kind="stable")
        owner, values = owner[order], np.concatenate(parts)[order].astype(np.int8)
        counts = np.bincount(rows[owner], minlength=outputs)
        return cls(width * groups, tap_count, counts, (first_quads[rows] + quads)[owner], taps[owner], values)

    @classmethod
    def from_bytes(cls, tables: bytes, weights: NDArray[np.int8]) -> Self:
        found = deserialize(tables, LAYOUTS)
        if serialize(found, LAYOUTS) != tables:
            raise ValueError("its tables do not match their checksum")
        sizes, rows, feeds = (LAYOUTS[name].unpack(found[name]) for name in ("quad_sizes", "quad_rows", "quad_feeds"))
        numbers = int(sizes["in_channels"][0]), int(sizes["taps"][0])
        return cls(*numbers, rows["block_count"], feeds["quad"], feeds["tap"], weights.reshape(len(feeds["tap"]), QUAD))

    @property
    def out_channels(self) -> int:
        return len(self.counts)

    @property
    def feed_count(self) -> int:
        """The quads times the taps, which is how many blocks a dense layer has for each output."""
        return -(-self.in_channels // QUAD) * self.tap_count

    @property
    def density(self) -> float:
        """The share of the dense layer's blocks."""
        return len(self.quads) / (self.out_channels * self.feed_count)

    def tables(self) -> dict[str, Any]:
        return {
            "quad_sizes": LAYOUTS["quad_sizes"].pack(in_channels=self.in_channels, taps=self.tap_count),
            "quad_rows": LAYOUTS["quad_rows"].pack(
                first_block=offsets(self.counts)[: self.out_channels], block_count=self.counts
            ),
            "quad_feeds": LAYOUTS["quad_feeds"].pack(quad=self.quads, tap=self.taps),
        }

    def to_bytes(self) -> bytes:
        return serialize(self.tables(), LAYOUTS)
