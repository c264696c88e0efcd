"""The two ways to give a graph's convolutions their blocks: by the weights alone, or by calibration."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from ..graph import Convolution, Graph, Kernel
from ..graph._cost import is_wide
from ..lut import ChannelMap, Window
from ._calibration import calibrate
from ._choice import Choice, Pruning
from ._network import Layer, Network
from ._samples import BATCH, Array

_WORTH_MORE = "its operations are worth more than others'"


class LayerTimes(Protocol):
    """Of one convolution alone, by the size of its outputs."""

    def cycles(self, channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float: ...

    def seconds(self, channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float: ...


def choose_blocks(
    graph: Graph, layers: Sequence[Convolution], pruning: Pruning, advance: Callable[[], Any], merges: bool
) -> Graph:
    """If it `merges`, blocks of under 8 inputs that have the same outputs become one."""
    kernels = {own.kernel: own.usual_positions for own in layers if own.kernel}
    choices = pruning.choose(list(kernels), advance, merges=merges and pruning.block[0] < 8, positions=kernels)
    return graph.replacing({own: _with_choice(own, choice) for own, choice in zip(layers, choices, strict=True)})


def calibrate_blocks(
    graph: Graph,
    running: AbstractContextManager[Network],
    layers: Sequence[Convolution],
    samples: Array,
    density: float | Mapping[Convolution, float],
    block: Sequence[int] | None,
    regroups: bool,
    times: LayerTimes,
    advance: Callable[[], Any],
) -> Graph:
    """`density` is the share of all the graph's operations that stays, or each layer's own. Assigns the new weights."""

    def cost(measure: Callable[..., float], own: Layer, channel_map: ChannelMap) -> float:
        return measure(channel_map, own.node.window, own.output_size, BATCH * own.sums_shape[0])

    reasons = {own: reason for own in layers if (reason := _obstacle(own))}
    with running as network:
        taken, refused = network.survey([Layer(graph, own) for own in layers if own not in reasons], samples)
        wanted = (
            {own: density[own.node] for own in taken} if isinstance(density, Mapping) else _share(density, graph, taken)
        )
        results = calibrate(network, taken, samples, wanted, block, regroups, partial(cost, times.cycles), advance)
    reasons |= {own.node: reason for own, reason in refused.items()}
    changes = {own: own.left_alone(reason) for own, reason in reasons.items()}
    for own, (weights, offsets, cut, error) in results.items():
        choice = cut.choice(own.kernel, merges=True) if cut else Choice(own.kernel.own_map(), why_dense=_WORTH_MORE)
        network.assign(own, weights, offsets)
        before = cost(times.seconds, own, own.kernel.own_map())
        after = before if choice.why_dense else cost(times.seconds, own, choice.channel_map)
        kernel = Kernel(weights.reshape(own.kernel.taps, *own.kernel.channels), name=own.kernel.name)
        figures = {"error": math.sqrt(max(error, 0)), "seconds_before": before, "seconds_after": after}
        changes[own.node] = _with_choice(replace(own.node, kernel=kernel, figures=figures), choice)
    return graph.replacing(changes)


def _share(density: float, graph: Graph, taken: Sequence[Layer]) -> float:
    """The layers that are pruned make up for those that are not, where it is known how much those cost."""
    ours = {own.node: 2 * own.node.weights * own.positions for own in taken}
    operations: list[Any] = [ours.get(own, own.operations) for own in graph.convolutions]
    return 1 - (1 - density) * sum(operations) / sum(ours.values()) if ours and None not in operations else density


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
