"""What pruning did to a model's outputs and to its time, measured on samples that played no part in it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ._samples import Array, in_batches

_TIMED_ROUNDS = 5


@dataclass(frozen=True)
class Measurements:
    """`output_change` is the root mean square of the change, over the standard deviation of the outputs.

    `agreement` is the share of the samples whose largest output stays the same one. Times are for one batch.
    """

    samples: int
    output_change: float
    agreement: float
    batch: int
    seconds_before: float
    seconds_after: float

    def __str__(self) -> str:
        return (
            f"On {self.samples} held-out samples the outputs moved by {self.output_change:.1%} of their spread, and "
            f"{self.agreement:.0%} kept their largest.\nA batch of {self.batch} took "
            f"{self.seconds_before * 1e3:.1f} ms before, and {self.seconds_after * 1e3:.1f} ms after."
        )


def hold_out(samples: Array) -> tuple[Array, Array]:
    """Every eighth, since samples often come sorted."""
    is_held = np.arange(len(samples)) % 8 == 7
    return samples[~is_held], samples[is_held]


def measure(before: Callable[[Array], Array], after: Callable[[Array], Array], samples: Array) -> Measurements:
    """Each function gives a row for each sample of a batch."""
    batches, seconds = in_batches(samples), (list[float](), list[float]())
    old, new = (np.concatenate([predict(batch) for batch in batches], dtype=np.float64) for predict in (before, after))
    for _ in range(_TIMED_ROUNDS):
        for predict, own in zip((before, after), seconds, strict=True):
            start = time.perf_counter()
            predict(batches[0])
            own.append(time.perf_counter() - start)
    change = np.sqrt(np.square(new - old).mean()) / (old.std() or 1)
    agreement = np.mean(old.argmax(axis=1) == new.argmax(axis=1))
    return Measurements(
        len(samples), float(change), float(agreement), len(batches[0]), *map(statistics.median, seconds)
    )
