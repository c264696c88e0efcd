"""Runs a graph node by node, with stand-ins for some of its convolutions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..graph import Affine, Convolution, Graph, Node
from ..graph._chains import followers, residual_of
from ._outputs import Outputs, comparable, weights_of
from ._rounding import Rounding
from ._samples import BATCH, Array, in_batches
from ._structures import Path, floats_in, tensors_in

Tensor = Any  # a framework's
Hook = Callable[[Tensor], Tensor]  # from a convolution's inputs to its sums, without the bias
Hooks = Mapping[Any, Hook]  # by `Layer`, or by `Rounding` for one that rounds a tensor
Values = dict[Hashable, Tensor]

INPUT = "input"  # the key of a model's one input
_MOST_FEEDS = 16384  # inputs times taps, whose covariance takes 1 GB
_SURVEYED_BATCHES = 8


class Layer:
    """A convolution, and what follows its sums. `Network.survey` fills in `step` and `sums_shape`.

    Attributes:
        norm: The batch norm after it, if there is one.
        residual: The tensor that is added after that.
        has_offsets: Whether it has a bias or a batch norm, to take a change of its outputs' means.
    """

    step = 0
    sums_shape: tuple[int, ...] = ()  # for one sample

    def __init__(self, graph: Graph, node: Convolution) -> None:
        assert node.kernel is not None
        self.node, self.kernel, self.channels_last = node, node.kernel, node.channels_last
        after = followers(graph, node)
        self.norm = norm if isinstance(norm := after.get("batch norm"), Affine) else None
        self.gains = self.norm.gains if self.norm else np.ones(self.kernel.channels[1], np.float32)
        self.residual, self.has_offsets = residual_of(node, after), node.has_bias or self.norm is not None

    @property
    def output_size(self) -> tuple[int, ...]:
        return self.sums_shape[1:-1] if self.channels_last else self.sums_shape[2:]

    @property
    def positions(self) -> int:
        return self.sums_shape[0] * math.prod(self.output_size)

    def along_channels(self, vector: Any) -> Any:
        return vector if self.channels_last else vector.reshape(-1, *[1] * self.node.window.rank)


class Network(ABC):
    """What calibration needs of a framework. Each of the model's `outputs` may be a structure of tensors.

    Attributes:
        steps: The nodes that the outputs need, in the order in which they run.
        compared: The outputs that count, each with what a change of its values counts. `survey` fills it in.
        has_other_outputs: Whether the model also gives tensors that do not count, such as integers.
        batch: How many samples run at once.
        live_bytes: About how much memory the samples may take on their way through the network.
    """

    compared: Mapping[Path, Array] = {}
    has_other_outputs = False
    has_gradients = True
    batch = BATCH
    live_bytes = 7 << 28

    def __init__(self, graph: Graph, outputs: Sequence[Hashable]) -> None:
        self.graph, self.steps, self.outputs = graph, _branch_by_branch(graph, outputs), outputs
        readers = {key: number for number, step in enumerate(self.steps) for key in step.inputs}
        self._last_readers = readers | dict.fromkeys(outputs, len(self.steps))

    @abstractmethod
    def apply(self, node: Node, *inputs: Tensor) -> Sequence[Tensor]:
        """Runs the node's original."""

    @abstractmethod
    def assign(self, convolution: Layer, weights: Array, offsets: Array) -> None:
        """Gives the original new weights, and adds to its sums through its bias or its batch norm."""

    @abstractmethod
    def intercepting(self, hooks: Mapping[Layer, Hook]) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def hook(self, convolution: Layer, weights: Array, added: Array | Tensor | None = None) -> Hook:
        """`weights` are ([tap][input], outputs). What is `added` broadcasts to the sums."""

    @abstractmethod
    def tensor(self, array: Array) -> Tensor: ...

    @abstractmethod
    def array(self, tensor: Tensor) -> Array:
        """In float32."""

    def gradients(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], arrays: list[Array], seeds: list[Array]
    ) -> list[Array] | None:
        """Of the sum of the function's results times the seeds. None if the framework cannot differentiate it."""
        return None

    def dense_hook(self, convolution: Layer) -> Hook:
        return self.hook(convolution, convolution.kernel.matrix())

    def map(self, function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterable[Any]:
        """In order. A network that can run on several threads at once shares the batches out."""
        return map(function, batches)

    def run(self, batch: Array, hooks: Hooks, stop: int | None = None) -> Values:
        """The values that the steps from `stop` on need."""
        values: Values = {INPUT: self.tensor(batch)}
        for step in range(len(self.steps) if stop is None else stop):
            self.advance(values, step, hooks)
        return values

    def advance(self, values: Values, number: int, hooks: Hooks) -> None:
        step = self.steps[number]
        inputs = [values[key] for key in step.inputs]
        if isinstance(step, Rounding):
            values[step.outputs[0]] = hooks[step](*inputs) if step in hooks else inputs[0]
        else:
            here = {own: hook for own, hook in hooks.items() if isinstance(own, Layer) and own.step == number}
            with self.intercepting(here):
                values.update(zip(step.outputs, self.apply(step, *inputs), strict=True))
        for key in [key for key in values if self._last_readers.get(key, -1) <= number]:
            del values[key]

    def floats_in(self, values: Values) -> dict[Path, Tensor]:
        """The outputs that are in floating point."""
        return floats_in([values[key] for key in self.outputs])

    def outputs_in(self, values: Values) -> Outputs:
        return {path: self.array(own) for path, own in self.floats_in(values).items()}

    def survey(self, convolutions: Sequence[Layer], samples: Array) -> tuple[list[Layer], dict[Layer, str]]:
        """Those that calibration can take, in the order of their calls, and the reasons for the others.

        It takes several batches, since a model may branch on their values.
        """
        order: list[Layer] = []
        reasons: dict[Layer, str] = {}
        runs_once = "calibration takes only layers that run once"
        outputs = []
        for number, batch in enumerate([samples[:1], *in_batches(samples, self.batch)[:_SURVEYED_BATCHES]]):
            values, calls = self._watch(convolutions, batch)
            outputs.append(self.outputs_in(values))
            if number == 1:
                paths = comparable(outputs[0], outputs[1], len(batch))
                self.has_other_outputs = len(tensors_in([values[key] for key in self.outputs])) > len(paths)
            place = 0
            for own, (shape, *later) in calls.items():
                if own not in order:
                    order.insert(place, own)
                    own.sums_shape = (shape[0] // len(batch), *shape[1:])
                place = max(place, order.index(own) + 1)
                is_batched = len(shape) == own.node.window.rank + 2 and shape[0] > 0
                if later:
                    reasons[own] = runs_once
                elif not is_batched or shape != (own.sums_shape[0] * len(batch), *own.sums_shape[1:]):
                    reasons.setdefault(own, "calibration takes only layers that do the same work for each sample")
        self.compared = {path: weights_of([own[path] for own in outputs[1:] if path in own]) for path in paths}
        reasons |= {own: runs_once for own in convolutions if own not in order}
        too_wide = (own for own in convolutions if len(own.kernel.matrix()) > _MOST_FEEDS)
        reasons |= dict.fromkeys(too_wide, f"over {_MOST_FEEDS} inputs times taps")
        return [own for own in order if own not in reasons], reasons

    def _watch(self, convolutions: Sequence[Layer], batch: Array) -> tuple[Values, dict[Layer, list[tuple[int, ...]]]]:
        """Runs a batch, and notes each convolution's step. Also gives the shapes of the sums of each one's calls."""
        calls: dict[Layer, list[tuple[int, ...]]] = {}

        def noting(own: Layer) -> Hook:
            def hook(images: Tensor) -> Tensor:
                sums, own.step = self.dense_hook(own)(images), number
                calls.setdefault(own, []).append(tuple(sums.shape))
                return sums

            return hook

        values: Values = {INPUT: self.tensor(batch)}
        with self.intercepting({own: noting(own) for own in convolutions}):
            for number in range(len(self.steps)):
                self.advance(values, number, {})
        return values, calls

    def takes_channels_last(self, first: Layer, samples: Array) -> bool:
        return first.channels_last

    def images(self, convolution: Layer, tensor: Tensor) -> Array:
        """Channels last."""
        return self.array(tensor) if convolution.channels_last else np.moveaxis(self.array(tensor), 1, -1)


def _branch_by_branch(graph: Graph, outputs: Sequence[Hashable]) -> list[Node]:
    """So that one term of an add is whole before the last layer of the other is fitted."""
    done: dict[Node, None] = {}
    waiting = list(filter(None, map(graph.writer, outputs)))
    while waiting:
        if missing := [node for node in map(graph.writer, waiting[-1].inputs) if node and node not in done]:
            waiting.append(missing[-1])
        else:
            done[waiting.pop()] = None
    return list(done)
