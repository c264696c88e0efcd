"""Takes samples through a network a step at a time, both dense and pruned, and stops at each convolution.

Early layers have many positions and few weights, so few samples suffice there, and many would not fit memory. More
join as the images shrink. Once all have joined, mirrored and shifted copies of images follow.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ._network import Hook, Hooks, Layer, Network, Tensor, Values
from ._observations import Example, Observations
from ._rounding import Range, Rounding
from ._samples import Array, in_batches

_MOST_OBSERVED_BYTES = 1 << 29
_LEAST_SAMPLES, _MOST_VIEWS = 64, 3
_MOST_ROWS_OF_A_SAMPLE = 400  # more of them would tell little more
_OVERDRAFT = 1.5  # of the memory for live tensors, in the steps between two admissions of samples

Fitter = Callable[[Layer, Observations], Hook | None]


class _Reached(Exception):
    """Ends a step at the convolution whose inputs are wanted."""


class Sweep:
    """Each convolution is observed at about `rows` positions."""

    def __init__(self, network: Network, convolutions: Sequence[Layer], samples: Array, rows: int) -> None:
        self._network, self._convolutions, self._rows = network, convolutions, rows
        is_image = samples.ndim == 4 and any(len(own.output_size) == 2 for own in convolutions[:1])
        self._axes = (1, 2) if is_image and network.takes_channels_last(convolutions[0], samples) else (2, 3)
        batches = in_batches(samples, network.batch)
        self._waiting = [(view, batch) for view in range(_MOST_VIEWS if is_image else 1) for batch in batches]
        self._hooks: dict[Any, Any] = {}
        self._batches: list[tuple[Values, Values]] = []  # one dict twice, until a layer has changed

    def run(self, fit: Fitter, fixed: Hooks | None = None, roundings: Collection[Rounding] = ()) -> dict[Any, Hook]:
        """A convolution for which `fit` gives a hook goes on with that, as do the `fixed` ones. Returns all the hooks.

        Each rounding gets a `Range` that suits the pruned network.
        """
        network, self._hooks = self._network, dict(fixed or {})
        last = max([own.step for own in self._convolutions] + list(map(network.steps.index, roundings)), default=-1)
        values, self._step_bytes = network.run(self._waiting[0][1], {}, 0), list[int]()
        for number in range(last + 1):
            network.advance(values, number, {})
            self._step_bytes.append(_bytes_of([values]))
        del values
        for number, step in enumerate(network.steps[: last + 1]):
            if step in roundings:
                self._admit(number, _LEAST_SAMPLES)
                self._hooks[step] = Range.of([network.array(pruned[step.inputs[0]]) for _, pruned in self._batches])
            for own in (own for own in self._convolutions if own.step == number):
                self._admit(number, self._rows_for(own) / min(own.positions, _MOST_ROWS_OF_A_SAMPLE))
                if hook := fit(own, self._observe(own)):
                    self._hooks[own] = hook
            self._advance(number)
        return self._hooks

    def _advance(self, step: int) -> None:
        def advance(number: int) -> None:
            dense, pruned = self._batches[number]
            if self._hooks:
                self._batches[number] = dense, pruned = dense, dict(pruned)
                self._network.advance(pruned, step, self._hooks)
            self._network.advance(dense, step, {})

        if self._batches:
            advance(0)  # which shows what the others will take
            del self._batches[max(int(_OVERDRAFT * self._room()), 1) :]
            list(self._network.map(advance, range(1, len(self._batches))))

    def _admit(self, step: int, samples: float) -> None:
        def started(waiting: tuple[int, Array]) -> tuple[Values, Values]:
            dense = self._network.run(batch := self._view(*waiting), {}, step)
            return dense, self._network.run(batch, self._hooks, step) if self._hooks else dense

        self._batches = self._batches or [started(self._waiting.pop(0))]
        # One that a later step has no room for would be dropped there, and another run again from the start.
        later = _OVERDRAFT * self._network.live_bytes / (max(self._step_bytes[step:]) * (1 + bool(self._hooks)))
        wanted = min(math.ceil(max(samples, _LEAST_SAMPLES) / self._network.batch), int(min(self._room(), later)))
        count = max(wanted - len(self._batches), 0)
        self._batches += self._network.map(started, self._waiting[:count])
        del self._waiting[:count]

    def _view(self, view: int, batch: Array) -> Array:
        if view % 2:
            batch = np.flip(batch, self._axes[1])
        for axis in self._axes if view else ():
            # An odd shift gives strided layers other patches.
            size = batch.shape[axis]
            batch = batch.take(np.abs(np.arange(size) - min((view * size // 20) | 1, size - 1)), axis)
        return batch

    def _room(self) -> float:
        """For how many batches."""
        return self._network.live_bytes / _bytes_of(self._batches[0])

    def _rows_for(self, convolution: Layer) -> int:
        feeds, outputs = convolution.kernel.matrix().shape
        return min(self._rows, _MOST_OBSERVED_BYTES // (4 * (feeds + outputs)))

    def _observe(self, own: Layer) -> Observations:
        has_residual = len(getattr(self._batches[0][0].get(own.residual), "shape", ())) == len(own.sums_shape)
        examples, rows = self._examples(own, has_residual), self._rows_for(own)
        return Observations(own.node.window, own.gains, own.has_offsets, examples, rows, len(self._batches))

    def _examples(self, own: Layer, has_residual: bool) -> Iterator[Example]:
        network, convolve = self._network, self._network.dense_hook(own)

        def example(dense: Values, pruned: Values) -> Example | None:
            # A model that branches on values may pass the layer by, or do so only once it is pruned.
            if (inputs := self._inputs(own, dense, {})) is None or not math.prod(inputs.shape):
                return None
            sums, changed = network.images(own, convolve(inputs)), self._inputs(own, pruned, self._hooks)
            inputs = changed if changed is not None and changed.shape == inputs.shape else inputs
            terms = [network.images(own, side[own.residual]) for side in (dense, pruned) if has_residual]
            residuals = (terms[0], terms[1]) if terms and terms[0].shape == sums.shape else None  # if none broadcasts
            return Example(network.images(own, inputs), sums, residuals)

        is_reached = False
        for found in filter(None, network.map(lambda batch: example(*batch), self._batches)):
            is_reached = True
            yield found
        if not is_reached:
            raise ValueError(f"too few of the samples reach layer {own.kernel.name!r}: name it in exclude")

    def _inputs(self, convolution: Layer, values: Values, hooks: Hooks) -> Tensor | None:
        """A step may hold several convolutions, as a custom layer does."""
        found = []

        def take(images: Tensor) -> Tensor:
            found.append(images)
            raise _Reached

        try:
            self._network.advance(dict(values), convolution.step, {**hooks, convolution: take})
        except Exception:  # a framework may wrap it in one of its own
            if not found:
                raise
        return found.pop() if found else None


def _bytes_of(sides: Sequence[Values]) -> int:
    tensors = {id(own): own for side in sides for own in side.values() if hasattr(own, "shape")}
    return sum(4 * math.prod(own.shape) for own in tensors.values()) or 1
