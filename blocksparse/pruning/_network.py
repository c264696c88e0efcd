"""A model as calibration sees it: a list of steps, whose convolutions it can stand in for. No weight changes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..graph._kernel import Kernel
from ._observations import Patches
from ._outputs import Outputs, comparable
from ._samples import Array, in_batches
from ._structures import Path, floats_in, tensors_in

Tensor = Any  # a framework's
Hook = Callable[[Tensor], Tensor]  # from a convolution's inputs to its sums, without the bias
Values = dict[Hashable, Tensor]

INPUT = "input"
_MOST_FEEDS = 16384  # inputs times taps, whose covariance takes 1 GB
_SURVEYED_SAMPLES = 64


class Step(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


class Tail(NamedTuple):
    """What is known to follow the sums: each channel's gain, as of a batch norm, and then the key of an added term."""

    gains: Array
    residual: Hashable | None = None


@dataclass(eq=False)
class Convolution:
    """A dense one. `Network.survey` fills in the last two."""

    kernel: Kernel
    patches: Patches
    channels_last: bool
    tail: Tail
    has_offsets: bool  # a bias or a batch norm, to take a change of the outputs' means
    step: int = 0
    sums_shape: tuple[int, ...] = ()  # for one sample

    @property
    def output_size(self) -> tuple[int, ...]:
        return self.sums_shape[1:-1] if self.channels_last else self.sums_shape[2:]

    @property
    def positions(self) -> int:
        return self.sums_shape[0] * math.prod(self.output_size)

    def along_channels(self, vector: Array) -> Array:
        return vector if self.channels_last else vector.reshape(-1, *[1] * len(self.output_size))


class Network(ABC):
    """`steps` may come in any order. The outputs do not need all of them, and each may be a structure of tensors.

    Attributes:
        compared: The outputs that count. `survey` fills it in.
        has_other_outputs: Whether the model also gives tensors that do not count, such as integers.
    """

    compared: Sequence[Path] = ()
    has_other_outputs = False

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Hashable]) -> None:
        self.steps, self.outputs = _branch_by_branch(steps, outputs), outputs
        readers = {key: number for number, step in enumerate(self.steps) for key in step.inputs}
        self._last_readers = readers | dict.fromkeys(outputs, len(self.steps))

    @abstractmethod
    def intercepting(self, hooks: Mapping[Convolution, Hook]) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def hook(self, convolution: Convolution, weights: Array, added: Array | Tensor | None = None) -> Hook:
        """`weights` are ([tap][input], outputs). What is `added` broadcasts to the sums."""

    @abstractmethod
    def tensor(self, array: Array) -> Tensor: ...

    @abstractmethod
    def array(self, tensor: Tensor) -> Array:
        """In float32."""

    @abstractmethod
    def gradients(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], arrays: list[Array], seeds: list[Array]
    ) -> list[Array] | None:
        """Of the sum of the function's results times the seeds. None if the framework cannot differentiate it."""

    def run(self, batch: Array, hooks: Mapping[Convolution, Hook], stop: int | None = None) -> Values:
        """The values that the steps from `stop` on need."""
        values: Values = {INPUT: self.tensor(batch)}
        for step in range(len(self.steps) if stop is None else stop):
            self.advance(values, step, hooks)
        return values

    def advance(self, values: Values, number: int, hooks: Mapping[Convolution, Hook]) -> None:
        step = self.steps[number]
        with self.intercepting({own: hook for own, hook in hooks.items() if own.step == number}):
            values.update(zip(step.outputs, step.run(*(values[key] for key in step.inputs)), strict=True))
        for key in [key for key in values if self._last_readers.get(key, -1) <= number]:
            del values[key]

    def floats_in(self, values: Values) -> dict[Path, Tensor]:
        """The outputs that are in floating point."""
        return floats_in([values[key] for key in self.outputs])

    def outputs_in(self, values: Values) -> Outputs:
        return {path: self.array(own) for path, own in self.floats_in(values).items()}

    def survey(
        self, convolutions: Sequence[Convolution], samples: Array
    ) -> tuple[list[Convolution], dict[Convolution, str]]:
        """Those that calibration can take, in the order of their calls, and the reasons for the others.

        It takes several batches, since a model may branch on their values.
        """
        order: list[Convolution] = []
        reasons: dict[Convolution, str] = {}
        runs_once = "calibration takes only layers that run once"
        for number, batch in enumerate([samples[:1], *in_batches(samples[:_SURVEYED_SAMPLES])]):
            values, calls = self._watch(convolutions, batch)
            if number == 0:
                of_one = self.outputs_in(values)
            elif number == 1:
                self.compared = comparable(of_one, self.outputs_in(values), len(batch))
                self.has_other_outputs = len(tensors_in([values[key] for key in self.outputs])) > len(self.compared)
            place = 0
            for own, (shape, *later) in calls.items():
                if own not in order:
                    order.insert(place, own)
                    own.sums_shape = (shape[0] // len(batch), *shape[1:])
                place = max(place, order.index(own) + 1)
                is_batched = len(shape) == len(own.patches.size) + 2 and shape[0] > 0
                if later:
                    reasons[own] = runs_once
                elif not is_batched or shape != (own.sums_shape[0] * len(batch), *own.sums_shape[1:]):
                    reasons.setdefault(own, "calibration takes only layers that do the same work for each sample")
        reasons |= {own: runs_once for own in convolutions if own not in order}
        too_wide = (own for own in convolutions if len(own.kernel.matrix()) > _MOST_FEEDS)
        reasons |= dict.fromkeys(too_wide, f"over {_MOST_FEEDS} inputs times taps")
        return [own for own in order if own not in reasons], reasons

    def _watch(
        self, convolutions: Sequence[Convolution], batch: Array
    ) -> tuple[Values, dict[Convolution, list[tuple[int, ...]]]]:
        """Runs a batch, and notes each convolution's step. Also gives the shapes of the sums of each one's calls."""
        calls: dict[Convolution, list[tuple[int, ...]]] = {}

        def noting(own: Convolution) -> Hook:
            def hook(images: Tensor) -> Tensor:
                sums, own.step = self.hook(own, own.kernel.matrix())(images), number
                calls.setdefault(own, []).append(tuple(sums.shape))
                return sums

            return hook

        values: Values = {INPUT: self.tensor(batch)}
        with self.intercepting({own: noting(own) for own in convolutions}):
            for number in range(len(self.steps)):
                self.advance(values, number, {})
        return values, calls

    def images(self, convolution: Convolution, tensor: Tensor) -> Array:
        """Channels last."""
        return self.array(tensor) if convolution.channels_last else np.moveaxis(self.array(tensor), 1, -1)


def _branch_by_branch(steps: Sequence[Step], outputs: Sequence[Hashable]) -> list[Step]:
    """So that one term of an add is whole before the last layer of the other is fitted."""
    writers = {key: number for number, step in enumerate(steps) for key in step.outputs}
    done: dict[int, None] = {}
    waiting = [writers[key] for key in outputs if key in writers]
    while waiting:
        sources = (writers[key] for key in steps[waiting[-1]].inputs if key in writers)
        if missing := [number for number in sources if number not in done]:
            waiting.append(missing[-1])
        else:
            done[waiting.pop()] = None
    return [steps[number] for number in done]
