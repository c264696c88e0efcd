"""The two ways to give a graph's convolutions their blocks: by the weights alone, or by calibration."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..graph import Convolution, Graph, Kernel, Node
from ..graph._cost import is_wide
from ..lut import ChannelMap, Window
from ._calibration import Calibration
from ._choice import Choice, Pruning
from ._fitting import Fit
from ._network import Layer, Network
from ._quads import INT8_BLOCK, Block, held_quads, strongest_quads
from ._rounding import RoundedKernel, Rounding, round_to_nearest
from ._samples import BATCH, Array
from ._sensitivity import harmless_roundings

_WORTH_MORE = "its operations are worth more than others'"
_NO_DENSITY = "it has no density below 1"


class LayerTimes(Protocol):
    """Of one convolution alone, by the size of its outputs."""

    def cycles(self, channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float: ...

    def seconds(self, channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float: ...


def choose_blocks(
    graph: Graph, layers: Sequence[Convolution], pruning: Pruning, advance: Callable[[], Any], merges: bool
) -> Graph:
    """If it `merges`, blocks of under 8 inputs that have the same outputs become one."""
    if pruning.is_for_int8:
        return _choose_quads(graph, layers, pruning.density)
    kernels = {own.kernel: own.usual_positions for own in layers if own.kernel}
    choices = pruning.choose(list(kernels), advance, merges=merges and pruning.block[0] < 8, positions=kernels)
    return graph.replacing({own: _with_choice(own, choice) for own, choice in zip(layers, choices, strict=True)})


class CalibratedBlocks:
    """Prunes a graph by what it does to samples, and gives its roundings their ranges."""

    def __init__(
        self,
        graph: Graph,
        network: Network,
        layers: Sequence[Convolution],
        samples: Array,
        block: Block | None,
        regroups: bool,
        times: LayerTimes,
        advance: Callable[[], Any],
    ) -> None:
        self._graph, self._network, self._times, self._is_quads = graph, network, times, block == INT8_BLOCK
        self._fits: dict[Layer, Fit] = {}
        self._reasons = {own: reason for own in layers if (reason := _obstacle(own))}
        before = {own: graph.writer(own.inputs[0]) for own in layers if own.inputs}
        placed = {own: step for own, step in before.items() if isinstance(step, Rounding) and step in network.steps}
        surveyed = [Layer(graph, own) for own in layers if own not in self._reasons or own in placed]
        taken, refused = network.survey(surveyed, samples)
        self._reasons = {own.node: reason for own, reason in refused.items()} | self._reasons

        roundings = harmless_roundings(network, surveyed, samples)
        self._reasons |= {own: "it loses too much in int8" for own, step in placed.items() if step not in roundings}
        rounded = [own for own in surveyed if placed.get(own.node) in roundings and not own.node.is_transposed]
        prunable = [own for own in taken if own.node not in self._reasons]
        fitted = [own for own in taken if own in prunable or (own in rounded and own.node.is_plain)]
        self._nearest = {own: round_to_nearest(own.kernel) for own in rounded if own not in fitted}
        fixed = {own: network.hook(own, kernel.matrix()) for own, kernel in self._nearest.items()}
        cycles = partial(self._cost, times.cycles)
        self._calibration = Calibration(
            network, fitted, prunable, samples, block, regroups, cycles, advance, roundings, fixed
        )

    def pruned(self, density: float | Mapping[Convolution, float]) -> Graph:
        """`density` is the share of all the graph's operations that stays, or each layer's own."""
        prunable = self._calibration.prunable
        why_dense = _WORTH_MORE
        if isinstance(density, Mapping) or density == 1:
            why_dense = "" if self._is_quads else _NO_DENSITY
            wanted = {own: density[own.node] if isinstance(density, Mapping) else 1 for own in prunable}
            fits, hooks = self._calibration.fit(wanted)
        else:
            fits, hooks = self._calibration.fit(self._share(density))
        changes: dict[Node, Any] = {own: own.left_alone(reason) for own, reason in self._reasons.items()}
        changes |= {own: replace(own, range=hooks[own]) for own in self._calibration.roundings}  # type: ignore[arg-type]
        changes |= {own.node: replace(changes[own.node], kernel=kernel) for own, kernel in self._nearest.items()}
        for own, fit in fits.items():
            changes[own.node] = self._with_fit(own, fit, self._reasons.get(own.node, why_dense))
        self._fits = fits
        return self._graph.replacing(changes)

    def assign(self) -> None:
        """Gives the model's own layers the weights and offsets of the last `pruned`."""
        for own, fit in self._fits.items():
            self._network.assign(own, fit.weights, fit.offsets)

    def error_at(self, density: float) -> float:
        return self._calibration.error_at(self._share(density))

    def _with_fit(self, own: Layer, fit: Fit, why_dense: str) -> Convolution:
        kernel = _kernel_like(own.kernel, fit.weights)
        if fit.steps is not None:
            kernel = RoundedKernel(own.kernel, fit.weights, fit.steps)
        node = replace(own.node, kernel=kernel, figures={"error": math.sqrt(max(fit.error, 0))})
        if self._is_quads:
            return replace(_with_quads(node, own.kernel), skipped=None if fit.cut else why_dense)
        choice = fit.cut.choice(own.kernel, merges=True) if fit.cut else Choice(kernel.own_map(), why_dense=why_dense)
        before = self._cost(self._times.seconds, own, own.kernel.own_map())
        after = before if choice.why_dense else self._cost(self._times.seconds, own, choice.channel_map)
        figures = {**node.figures, "seconds_before": before, "seconds_after": after}
        return _with_choice(replace(node, figures=figures), choice)

    def _cost(self, measure: Callable[..., float], own: Layer, channel_map: ChannelMap) -> float:
        return measure(channel_map, own.node.window, own.output_size, BATCH * own.sums_shape[0])

    def _share(self, density: float) -> float:
        """The layers that are pruned make up for those that are not, where it is known how much those cost."""
        ours = {own.node: 2 * own.node.weights * own.positions for own in self._calibration.prunable}
        operations: list[Any] = [ours.get(own, own.operations) for own in self._graph.convolutions]
        is_known = ours and None not in operations
        return 1 - (1 - density) * sum(operations) / sum(ours.values()) if is_known else density


def _choose_quads(graph: Graph, layers: Sequence[Convolution], density: float) -> Graph:
    changes = {own: own.left_alone(reason) for own in layers if (reason := _obstacle(own))}
    kernels = {own: own.kernel for own in layers if own.kernel and own not in changes}
    for kernel in kernels.values():
        kernel.energy()  # which refuses weights that are not finite
    matrices = [(own.matrix(), own.channels[0]) for own in kernels.values()]
    for (own, kernel), weights in zip(
        kernels.items(), strongest_quads(matrices, density) if kernels else (), strict=True
    ):
        changes[own] = _with_quads(replace(own, kernel=_kernel_like(kernel, weights)), kernel)
    return graph.replacing(changes)


def _with_quads(own: Convolution, dense: Kernel) -> Convolution:
    """Its channel map stays whole, and its kernel has the zeros."""
    assert own.kernel is not None
    is_held, energy = held_quads(own.kernel.matrix(), dense.channels[0]), np.square(dense.matrix(), dtype=float)
    norm_kept = math.sqrt(energy[is_held].sum() / energy.sum()) if energy.any() else 1.0
    figures = {**own.figures, "density": float(is_held.mean()), "norm_kept": norm_kept}
    return replace(own, weights=int(is_held.sum()), skipped=None, figures=figures)


def _kernel_like(kernel: Kernel, weights: Array) -> Kernel:
    return Kernel(weights.reshape(kernel.taps, *kernel.channels), name=kernel.name)


def _obstacle(own: Convolution) -> str | None:
    if not own.is_plain:
        return "calibration takes only plain convolutions without groups"
    return None if own.kernel and is_wide(own.kernel) else f"only {own.channel_map.in_channels} input channels"


def _with_choice(own: Convolution, choice: Choice) -> Convolution:
    is_no_cut = choice.why_dense or choice.channel_map.pair_count >= own.channel_map.pair_count
    if own.is_ours and is_no_cut:
        return own
    if choice.why_dense:
        return own.left_alone(choice.why_dense)
    figures = {**own.figures, "norm_kept": choice.norm_kept}
    return replace(own.with_blocks(choice.channel_map), is_regrouped=choice.regrouped, figures=figures)
