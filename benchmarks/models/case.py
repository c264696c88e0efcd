"""What is timed, in terms that need no framework."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..problem import Array

IMAGE, CLASSES, LEARNING_RATE = (224, 224, 3), 1000, 1e-4


@dataclass(frozen=True)
class Case:
    """`targets` are the ratios to the best peer: for inference at batch 1 and 8, and for a training step at batch 8.

    `network` is a name in `networks.py`, or else a `.keras` file of stock layers, of which `saved` is the pruned twin.
    """

    network: str
    density: float | None
    block: tuple[int, int]
    targets: tuple[float, ...]
    saved: str | None = None


CASES = {
    "resnet50-16x16": Case("resnet50", 0.25, (16, 16), (2.5, 2.8, 2.5)),
    "resnext50": Case("resnext50", None, (16, 16), (1.0, 1.1, 1.4)),
    "regnetx": Case("regnetx", None, (16, 16), (1.0, 1.1, 1.4)),
    "resnet50-1x16": Case("resnet50", 0.25, (1, 16), (2.2, 2.5)),
    "resnet50-1x4": Case("resnet50", 0.5, (1, 4), (1.3, 1.5)),
    "mobilenetv2": Case("mobilenetv2", 0.25, (16, 16), (1.5, 1.5)),
}


class Step(NamedTuple):
    """One layer of a stock network. `inputs` name earlier steps, or "images". Kernels are (outputs, inputs, *taps)."""

    name: str
    kind: str
    inputs: list[str]
    options: dict[str, Any]
    weights: list[Array]


class Job(NamedTuple):
    """Keras makes its own network, from a fixed seed. The others follow `steps`."""

    case: Case
    steps: list[Step]


def images(batch: int) -> Array:
    return np.random.default_rng(batch).standard_normal((batch, *IMAGE), np.float32)


# Each one's name, and its batch.
PASSES = {"inference, batch 1": 1, "inference, batch 8": 8, "step, batch 8": 8}
