"""Teaches a pruned model to give its dense original's outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..lut.integers import integer
from ._measurements import compared_outputs
from ._outputs import Outputs, change_of, counted
from ._samples import Array, Input, in_batches
from ._state import keeping_random_state
from ._structures import Path
from ._training_data import TrainingData

BETA_2 = 0.95


class Student(ABC):
    """The pruned model. Its batch norms keep their statistics, as in inference."""

    @abstractmethod
    def predict(self, batch: Array) -> Outputs: ...

    @abstractmethod
    def get_weights(self) -> Any: ...

    @abstractmethod
    def set_weights(self, weights: Any) -> None: ...

    @abstractmethod
    def trainer(self, paths: Sequence[Path], rates: Sequence[float]) -> Callable[[Array, Array], float]:
        """Each call is a step of LAMB, at the next of the rates, and returns the mean squared error.

        Adam's steps would have to suit the weights' scale, which differs widely between models and between layers. The
        targets are the outputs at `paths`, as a row for each sample, with NaN where a value does not count.
        """


class History(NamedTuple):
    history: dict[str, list[float]]  # "loss" for each epoch, and "val_loss", which starts before training
    epoch: list[int]


def check_weights(trained: Sequence[Any], of_dense: Sequence[Any]) -> None:
    if shared := set(map(id, trained)) & set(map(id, of_dense)):
        raise ValueError(f"sparse and dense share {len(shared)} weights, which training would change: freeze those")
    if not trained:
        raise ValueError("sparse has no trainable weights: unfreeze it")


@keeping_random_state()
def recover(
    student: Student,
    teacher: Callable[[Array], Outputs],
    data: Any,
    wanted: Input,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    verbose: bool,
) -> History:
    epochs, batch_size = integer("epochs", epochs, 1), integer("batch_size", batch_size, 1)
    source = TrainingData(data, wanted, batch_size)
    paths = compared_outputs(teacher, first := source.held_out[0])
    shapes = [[own.shape for own in predict(first).values()] for predict in (student.predict, teacher)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"sparse and dense must have the same outputs, got {shapes[0]} and {shapes[1]}")

    def rows(outputs: Outputs, batch: Array) -> Array:
        return np.hstack([outputs[own].reshape(len(batch), -1) for own in paths])

    def teach(batch: Array) -> Array:
        return rows({path: np.where(counted(own), own, np.nan) for path, own in teacher(batch).items()}, batch)

    checks, rng, steps = [(batch, teach(batch)) for batch in source.held_out], np.random.default_rng(0), source.steps
    if source.is_array:
        images = np.concatenate(list(source.batches()))
        targets = np.concatenate([teach(batch) for batch in in_batches(images, batch_size)])
        steps = math.ceil(len(images) / batch_size)

    def lessons() -> Iterator[tuple[Array, Array]]:
        if source.is_array:
            return ((images[own], targets[own]) for own in in_batches(rng.permutation(len(images)), batch_size))
        return ((batch, teach(batch)) for batch in source.batches())

    def held_out_error() -> float:
        changes = [change_of(rows(student.predict(batch), batch), wanted) for batch, wanted in checks]
        return float(np.square(np.concatenate([change[counts] for change, counts in changes])).mean(dtype=np.float64))

    train = student.trainer(paths, (learning_rate * _schedule(epochs * steps)).tolist())
    best, losses, errors = student.get_weights(), list[float](), [held_out_error()]
    try:
        for epoch in range(epochs):
            losses.append(float(np.mean([train(*lesson) for lesson in lessons()])))
            if (error := held_out_error()) < np.nanmin(errors):
                best = student.get_weights()
            errors.append(error)
            if verbose:
                print(f"Epoch {epoch + 1} of {epochs}: error {losses[-1]:.4g}, and {error:.4g} on held-out samples")
    finally:
        student.set_weights(best)
    if verbose and np.nanargmin(errors) == 0:
        print("No epoch beat the start, so the model is unchanged. Give more data, or a lower learning_rate.")
    return History({"loss": losses, "val_loss": errors}, list(range(epochs)))


def _schedule(count: int) -> Array:
    """It rises at first, since LAMB's steps are of the full size however little is known. Then it falls on a cosine."""
    steps, warmup = np.arange(count), max(count // 20, 1)
    return np.where(steps < warmup, steps / warmup, (1 + np.cos(np.pi * (steps - warmup) / count)) / 2)
