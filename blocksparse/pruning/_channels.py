"""What each channel carries and counts for, without gradients, and the order and scale that suit int8.

A stream is a set of tensors with the same channels, such as a residual network's sums and all their terms. If only
layers write and read it, its channels can be moved and scaled within their weights, and no result changes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph import Activation, Add, Convolution, Graph, Kernel, Node, Opaque, Tensor
from ._network import Network
from ._pairing import pair_outputs
from ._quads import QUAD, held_quads
from ._rounding import Rounding
from ._samples import Array, enough, in_batches

_SAMPLES = 32
_NUDGE = 0.1  # of a tensor's spread, to measure an activation's slope
_EQUALISING = 0.5  # the power of its peak by which a channel is divided
_LEAST_PEAK = 0.25  # of the median channel's, since one that these samples hardly stir may yet stir for others
_MOST_ZEROS = 0.1  # a layer with more has been pruned before, in the order that it has


@dataclass(frozen=True, eq=False, kw_only=True)
class Channelwise(Opaque):
    """Treats all channels alike, and each alone."""

    is_pool: bool = False  # it mixes positions, wants channels first, and its results scale with its inputs


class Move(NamedTuple):
    """Place `i` gets the channel `order[i]`, divided by `scales[order[i]]`."""

    order: Array
    scales: Array

    def of(self, outputs: Array) -> Array:
        """Along the last axis."""
        return (outputs / self.scales)[..., self.order]


class Channels:
    """Measured on a few samples.

    Attributes:
        shapes: Of each tensor in a stream, for one sample.
        importances: For each of those, what a squared error in each channel does to the model's outputs.
    """

    def __init__(self, network: Network, samples: Array) -> None:
        self._graph = network.graph
        self._axes: dict[Tensor, int] = {}  # 1 or -1
        for stream in _streams(self._graph, joins_depthwise=False):
            if len(layouts := {own.channels_last for own in self._layers_at(stream)}) == 1:
                self._axes |= dict.fromkeys(stream, -1 if layouts.pop() else 1)
            elif layouts:  # as where a pool leads to a matrix, for which both are the same
                self._axes |= dict.fromkeys(stream, 1)
        batches = in_batches(samples[: enough(samples, _SAMPLES)], network.batch)
        self.shapes: dict[Tensor, tuple[int, ...]] = {}
        figures = defaultdict(list)
        for found in network.map(lambda batch: self._watch(network, batch), batches):
            for key, own in found.items():
                figures[key].append(own)
        self._variances, self._peaks, self._slopes = dict[Tensor, Array](), dict[Tensor, Array](), dict[Tensor, Array]()
        for key, own in figures.items():
            if len({part.shape for part in own}) == 1:
                means, squares, peaks, slopes = np.nan_to_num(np.stack(own, axis=1), posinf=0, neginf=0)
                self._variances[key] = np.maximum(squares.mean(axis=0) - means.mean(axis=0) ** 2, 0)
                self._peaks[key], self._slopes[key] = peaks.max(axis=0), slopes.mean(axis=0)
        self.importances = self._pass_back(network.steps)

    def moves(self, reorders: bool, rescales: bool) -> dict[Tensor, Move]:
        """For each tensor whose channels can move."""
        orders, scales = dict[Tensor, Array](), dict[Tensor, Array]()
        for stream in filter(self._is_free, _streams(self._graph, joins_depthwise=True) if reorders else ()):
            orders |= dict.fromkeys(stream, self._order(stream))
        for stream in filter(self._is_free, _streams(self._graph, joins_depthwise=False) if rescales else ()):
            if all(_keeps_scale(self._graph.writer(key)) for key in stream):
                scales |= dict.fromkeys(stream, self._scales(stream))
        counts = {key: len(own) for key, own in (orders | scales).items()}
        return {
            key: Move(orders.get(key, np.arange(count)), scales.get(key, np.ones(count, np.float32)))
            for key, count in counts.items()
        }

    def positions(self, own: Convolution) -> int | None:
        """At which a layer applies its filter to one sample."""
        key, channels = (
            (own.inputs[0], own.channel_map.in_channels)
            if own.is_transposed
            else (own.outputs[0], own.channel_map.out_channels)
        )
        return math.prod(self.shapes[key]) // channels if key in self.shapes else 0

    def _watch(self, network: Network, batch: Array) -> dict[Tensor, Array]:
        """Each channel's mean, mean square and peak, and the mean square of the slope of the node that gave it."""
        values, found = network.run(batch, {}, 0), {}
        for number, step in enumerate(network.steps):
            inputs = [values[key] for key in step.inputs]
            network.advance(values, number, {})
            for key in (key for key in step.outputs if key in self._axes and key in values):
                if (array := network.array(values[key])).ndim < 2 or not array.size:
                    continue
                self.shapes[key] = array.shape
                rows = self._by_channel(key, array)
                slopes = np.ones(len(rows))
                if isinstance(step, Activation):
                    nudge = _NUDGE * (before := network.array(inputs[0])).std() or np.float32(1)
                    nudged = network.array(network.apply(step, network.tensor(before + nudge))[0])
                    slopes = _mean_squares(self._by_channel(key, nudged - array)) / nudge**2
                found[key] = np.stack([rows.mean(axis=1), _mean_squares(rows), np.abs(rows).max(axis=1), slopes])
        return found

    def _by_channel(self, key: Tensor, array: Array) -> Array:
        return np.moveaxis(array, self._axes[key], 0).reshape(array.shape[self._axes[key]], -1)

    def _pass_back(self, steps: list[Node]) -> dict[Tensor, Array]:
        """As squared gradients would go back if the errors of channels were independent.

        To any node that is not understood, all channels count alike.
        """
        found: dict[Tensor, Array] = {}

        def add(key: Tensor, part: Array | None) -> None:
            if (variances := self._variances.get(key)) is not None:
                if part is None or part.shape != variances.shape:
                    part = np.ones_like(variances) / (variances.sum() or 1)
                found[key] = found.get(key, 0) + part

        for key in self._graph.outputs:
            add(key, None)
        for step in reversed(steps):
            after = found.get(step.outputs[0])
            if after is not None and isinstance(step, Convolution) and step.kernel:
                by_pair = np.square(_by_tap(step.kernel)).sum(axis=0) * after
                add(step.inputs[0], by_pair.reshape(len(by_pair), step.kernel.groups, -1).sum(axis=2).T.ravel())
            else:
                for key in step.inputs:
                    add(key, after * self._slopes[step.outputs[0]] if after is not None and _passes(step) else None)
        return found

    def _layers_at(self, stream: set[Tensor]) -> list[Convolution]:
        return [own for own in self._graph.convolutions if not stream.isdisjoint(own.inputs + own.outputs)]

    def _is_free(self, stream: set[Tensor]) -> bool:
        graph = self._graph
        nodes = {node for key in stream for node in (graph.writer(key), *graph.readers(key))}
        if not stream <= self.importances.keys() or len({len(self._variances[key]) for key in stream}) > 1:
            return False
        for node in nodes:
            if isinstance(node, Convolution):
                keys = stream.intersection(node.inputs + node.outputs)
                is_across = any(
                    node.channels_last != (self._axes[key] < 0) and len(self.shapes[key]) > 2 for key in keys
                )
                is_known = node.kernel and node.outputs[0] in self.importances
                if is_across or not is_known or not (node.is_plain or _is_depthwise(node)):
                    return False
            elif node is None or not _passes(node):
                return False
            elif isinstance(node, Channelwise) and node.is_pool:
                before, after = self.shapes[node.inputs[0]], self.shapes[node.outputs[0]]
                if before[:2] != after[:2] or (self._axes[node.inputs[0]] < 0 and len(before + after) > 4):
                    return False
            elif len({len(self.shapes[key]) for key in node.inputs + node.outputs}) > 1:
                return False
        return True

    def _order(self, stream: set[Tensor]) -> Array:
        """Each four neighbours are wanted by the same outputs, as far as can be."""
        count, strengths = len(self._variances[next(iter(stream))]), []
        for own in self._layers_at(stream):
            if own.inputs[0] in stream and own.is_plain and own.kernel:
                if held_quads(own.kernel.matrix(), count).mean() < 1 - _MOST_ZEROS:
                    return np.arange(count)
                energy = np.square(_by_tap(own.kernel)) * self._variances[own.inputs[0]][:, None]
                energy = (energy * self.importances[own.outputs[0]]).swapaxes(1, 2).reshape(-1, count)
                strengths.append((energy / (energy.mean() or 1)).astype(np.float32))
        if not strengths:
            return np.arange(count)
        return np.argsort(pair_outputs(np.concatenate(strengths), QUAD, 0.5, span=4096), kind="stable")

    def _scales(self, stream: set[Tensor]) -> Array:
        """A tensor has one range, so a channel far below the others would get few of its steps."""
        keys = [key for key in self._axes if key in stream]
        read = [key for key in keys if any(isinstance(own, Convolution) for own in self._graph.readers(key))]
        peaks = np.max([self._peaks[key] / (self._peaks[key].max() or 1) for key in read or keys], axis=0)
        usual = np.median(peaks[peaks > 0]) if peaks.any() else 1
        return np.asarray(np.maximum(peaks / usual, _LEAST_PEAK) ** _EQUALISING, np.float32)


def moved_kernel(own: Convolution, moves: Mapping[Tensor, Move]) -> Kernel:
    assert own.kernel is not None
    weights, before, after = _by_tap(own.kernel), moves.get(own.inputs[0]), moves.get(own.outputs[0])
    if before:
        weights = (weights * before.scales[:, None])[:, before.order] if own.is_plain else weights * before.scales
    return Kernel(np.ascontiguousarray(after.of(weights) if after else weights), own.kernel.groups, own.kernel.name)


def _streams(graph: Graph, joins_depthwise: bool) -> Iterator[set[Tensor]]:
    """A depthwise layer keeps its channels' order, but can change their scales."""
    streams = {key: {key} for node in graph.nodes for key in node.inputs + node.outputs}
    for node in graph.nodes:
        if _passes(node) or (joins_depthwise and _is_depthwise(node)):
            joined = set().union(*(streams[key] for key in node.inputs + node.outputs))
            streams |= dict.fromkeys(joined, joined)
    yield from {id(own): own for own in streams.values()}.values()


def _passes(node: Node) -> bool:
    return isinstance(node, Activation | Add | Channelwise | Rounding) and node.treats_channels_alike


def _keeps_scale(node: Node | None) -> bool:
    if isinstance(node, Activation):
        return node.function in ("relu", "leaky_relu")
    return node.is_pool if isinstance(node, Channelwise) else True


def _is_depthwise(node: Node) -> bool:
    kernel = node.kernel if isinstance(node, Convolution) and not (node.is_plain or node.is_transposed) else None
    return kernel is not None and kernel.channels == (kernel.groups, kernel.groups)


def _by_tap(kernel: Kernel) -> Array:
    return kernel.matrix().reshape(kernel.taps, -1, kernel.channels[1])


def _mean_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
