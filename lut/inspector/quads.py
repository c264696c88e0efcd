"""The int8 layers of a compiled model, whose tables depend on no image."""

from typing import Any

import numpy as np

from ..quad_tables import QUAD, QuadBlocks
from .replay import Fault


def summary(blocks: QuadBlocks) -> dict[str, Any]:
    """
    >>> summary(QuadBlocks.of(np.eye(2, 8, dtype=np.int8)[..., None]))["density"]
    0.5
    """
    return {
        "in_channels": blocks.in_channels,
        "out_channels": blocks.out_channels,
        "taps": blocks.tap_count,
        "blocks": len(blocks.quads),
        "density": blocks.density,
        "fewest_of_an_output": int(blocks.counts.min()),
        "most_of_an_output": int(blocks.counts.max()),
        "unread_quads": -(-blocks.in_channels // QUAD) - len(np.unique(blocks.quads)),
    }


def faults(blocks: QuadBlocks) -> list[Fault]:
    """What the core would refuse."""
    rows, quads = np.repeat(np.arange(blocks.out_channels), blocks.counts), -(-blocks.in_channels // QUAD)
    if len(rows) != len(blocks.quads):
        return [Fault("quad_rows", 0, f"the outputs have {len(rows)} blocks, but there are {len(blocks.quads)}")]
    is_spare = QUAD * blocks.quads[:, None] + np.arange(QUAD) >= blocks.in_channels
    tests = {
        "reads a quad or a tap that is not there": (blocks.quads >= quads) | (blocks.taps >= blocks.tap_count),
        "has a weight for a channel that is not there": (is_spare & (blocks.weights != 0)).any(1),
        "is out of order": np.diff(rows * quads + blocks.quads, prepend=0) < 0,
    }
    return [Fault("quad_feeds", int(found.argmax()), fault) for fault, found in tests.items() if found.any()]
