"""What is timed, in terms that need no framework."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..problem import Array

IMAGE, CLASSES, LEARNING_RATE = (224, 224, 3), 1000, 1e-4


@dataclass(frozen=True)
class Case:
    """`network` is a name in `networks.py`, or a `.keras` file of stock layers, whose pruned twin is `saved`."""

    network: str
    density: float | None = None
    block: tuple[int, int] = (16, 16)
    trains: bool = False  # whether a training step is timed too, where ours is the Keras model
    saved: str | None = None
    int8: bool = False  # the blocks are then 4 inputs × 1 output of one tap, and the peers are quantised too


CASES = {
    "resnet50-16x16": Case("resnet50", 0.25, trains=True),
    "resnet50-1x16": Case("resnet50", 0.25, (1, 16)),
    "resnet50-1x4": Case("resnet50", 0.5, (1, 4)),
    "resnet50-dense": Case("resnet50"),
    "resnext50": Case("resnext50", trains=True),
    "regnetx": Case("regnetx", trains=True),
    "mobilenetv2": Case("mobilenetv2", 0.25),
    "resnet50-int8-dense": Case("resnet50", int8=True),
    **{f"resnet50-int8-{density}": Case("resnet50", density, int8=True) for density in (0.5, 0.25, 0.1)},
    "mobilenetv2-int8-0.5": Case("mobilenetv2", 0.5, int8=True),
}


class Step(NamedTuple):
    """One layer of a stock network. `inputs` name earlier steps, or "images". Kernels are (outputs, inputs, *taps)."""

    name: str
    kind: str
    inputs: list[str]
    options: dict[str, Any]
    weights: list[Array]


class Job(NamedTuple):
    """Each contender makes the case's network itself, from a fixed seed, unless it is given `steps`."""

    case: Case
    steps: list[Step] | None = None


def images(batch: int) -> Array:
    return np.random.default_rng(batch).standard_normal((batch, *IMAGE), np.float32)


# Each one's name, and its batch.
PASSES = {"inference, batch 1": 1, "inference, batch 8": 8, "step, batch 8": 8}


def answer_to(pass_name: str) -> str:
    """The name of the call that gives a pass's result from stock layers."""
    return f"answer to {pass_name}"
