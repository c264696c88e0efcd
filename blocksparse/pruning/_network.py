"""A model as calibration sees it: a list of steps, whose convolutions it can stand in for. No weight changes."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._kernel import Kernel
from ._observations import Patches
from ._samples import Array

Tensor = Any  # a framework's
Hook = Callable[[Tensor], Tensor]  # from a convolution's inputs to its sums, without the bias
Values = dict[Hashable, Tensor]

INPUT = "input"
_MOST_FEEDS = 16384  # inputs times taps, whose covariance takes 1 GB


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
    """`steps` may come in any order. The outputs do not need all of them."""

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
    ) -> list[Array]:
        """Of the sum of the function's results times the seeds."""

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

    def outputs_in(self, values: Values) -> list[Array]:
        return [self.array(values[key]) for key in self.outputs]

    def survey(
        self, convolutions: Sequence[Convolution], sample: Array
    ) -> tuple[list[Convolution], dict[Convolution, str]]:
        """Those that calibration can take, in the order of their calls, and the reasons for the others."""
        calls: Counter[Convolution] = Counter()

        def noting(own: Convolution) -> Hook:
            def hook(images: Tensor) -> Tensor:
                sums = self.hook(own, own.kernel.matrix())(images)
                own.step, own.sums_shape = number, tuple(sums.shape)
                calls[own] += 1
                return sums

            return hook

        values: Values = {INPUT: self.tensor(sample)}
        with self.intercepting({own: noting(own) for own in convolutions}):
            for number in range(len(self.steps)):
                self.advance(values, number, {})
        reasons = {own: "calibration takes only layers that run once" for own in convolutions if calls[own] != 1}
        too_wide = (own for own in convolutions if len(own.kernel.matrix()) > _MOST_FEEDS)
        reasons |= dict.fromkeys(too_wide, f"over {_MOST_FEEDS} inputs times taps")
        return [own for own in calls if own not in reasons], reasons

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
