"""Takes samples through a network a step at a time, both dense and pruned, and stops at each convolution.

Early layers have many positions and few weights, so few samples suffice there, and many would not fit memory. More
join as the images shrink. Once all have joined, mirrored and shifted copies of images follow.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ._network import Hook, Layer, Network, Tensor, Values
from ._observations import Example, Observations
from ._samples import Array, in_batches

_MOST_LIVE_BYTES = 7 << 28
_MOST_OBSERVED_BYTES = 1 << 29
_LEAST_SAMPLES, _MOST_VIEWS = 64, 3
_MOST_ROWS_OF_A_SAMPLE = 400  # more of them would tell little more

Fitter = Callable[[Layer, Observations], Hook | None]


class _Reached(Exception):
    """Ends a step at the convolution whose inputs are wanted."""


class Sweep:
    """Each convolution is observed at about `rows` positions."""

    def __init__(self, network: Network, convolutions: Sequence[Layer], samples: Array, rows: int) -> None:
        self._network, self._convolutions, self._rows = network, convolutions, rows
        is_image = samples.ndim == 4 and len(convolutions[0].output_size) == 2
        self._axes = (1, 2) if convolutions[0].channels_last else (2, 3)
        self._waiting = [
            (view, batch) for view in range(_MOST_VIEWS if is_image else 1) for batch in in_batches(samples)
        ]
        self._hooks: dict[Layer, Hook] = {}
        self._batches: list[tuple[Values, Values]] = []  # one dict twice, until a layer has changed

    def run(self, fit: Fitter) -> None:
        """A convolution for which `fit` gives a hook goes on with that."""
        for step in range(max(own.step for own in self._convolutions) + 1):
            for convolution in (own for own in self._convolutions if own.step == step):
                self._admit(convolution)
                if hook := fit(convolution, self._observe(convolution)):
                    self._hooks[convolution] = hook
            for number, (dense, pruned) in enumerate(self._batches):
                if self._hooks:
                    self._batches[number] = dense, pruned = dense, dict(pruned)
                    self._network.advance(pruned, step, self._hooks)
                self._network.advance(dense, step, {})
            while len(self._batches) > 1 and len(self._batches) * self._batch_bytes() > 1.5 * _MOST_LIVE_BYTES:
                self._batches.pop()

    def _admit(self, convolution: Layer) -> None:
        positions = min(convolution.positions, _MOST_ROWS_OF_A_SAMPLE)
        wanted = max(self._rows_for(convolution) / positions, _LEAST_SAMPLES)
        while self._waiting and len(self._batches) * len(self._waiting[0][1]) < wanted:
            if self._batches and (len(self._batches) + 1) * self._batch_bytes() > _MOST_LIVE_BYTES:
                return
            batch = self._view(*self._waiting.pop(0))
            dense = self._network.run(batch, {}, convolution.step)
            self._batches.append(
                (dense, self._network.run(batch, self._hooks, convolution.step) if self._hooks else dense)
            )

    def _view(self, view: int, batch: Array) -> Array:
        if view % 2:
            batch = np.flip(batch, self._axes[1])
        for axis in self._axes if view else ():
            # An odd shift gives strided layers other patches.
            size = batch.shape[axis]
            batch = batch.take(np.abs(np.arange(size) - min((view * size // 20) | 1, size - 1)), axis)
        return batch

    def _batch_bytes(self) -> int:
        tensors = {id(own): own for side in self._batches[0] for own in side.values() if hasattr(own, "shape")}
        return sum(4 * math.prod(own.shape) for own in tensors.values())

    def _rows_for(self, convolution: Layer) -> int:
        feeds, outputs = convolution.kernel.matrix().shape
        return min(self._rows, _MOST_OBSERVED_BYTES // (4 * (feeds + outputs)))

    def _observe(self, own: Layer) -> Observations:
        has_residual = len(getattr(self._batches[0][0].get(own.residual), "shape", ())) == len(own.sums_shape)
        examples, rows = self._examples(own, has_residual), self._rows_for(own)
        return Observations(own.node.window, own.gains, own.has_offsets, examples, rows, len(self._batches))

    def _examples(self, own: Layer, has_residual: bool) -> Iterator[Example]:
        network, convolve = self._network, self._network.hook(own, own.kernel.matrix())
        is_reached = False
        for dense, pruned in self._batches:
            # A model that branches on values may pass the layer by, or do so only once it is pruned.
            if (inputs := self._inputs(own, dense, {})) is None or not math.prod(inputs.shape):
                continue
            is_reached, sums = True, network.images(own, convolve(inputs))
            changed = self._inputs(own, pruned, self._hooks)
            inputs = changed if changed is not None and changed.shape == inputs.shape else inputs
            terms = [network.images(own, side[own.residual]) for side in (dense, pruned) if has_residual]
            residuals = (terms[0], terms[1]) if terms and terms[0].shape == sums.shape else None  # if none broadcasts
            yield Example(network.images(own, inputs), sums, residuals)
        if not is_reached:
            raise ValueError(f"too few of the samples reach layer {own.kernel.name!r}: name it in exclude")

    def _inputs(self, convolution: Layer, values: Values, hooks: Mapping[Layer, Hook]) -> Tensor | None:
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
