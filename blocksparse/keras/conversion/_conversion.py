"""Puts block-sparse layers in place of the convolutions whose blocks have been chosen, and notes what changed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras

from ...pruning import Choice, Kernel, LayerReport
from ._fusion import Fuser, Fusion, follows_causal_padding
from ._reordering import channel_orders
from ._stock import SEPARABLE, SPARSE, Epilogue, extended_copy, groups_of, is_transposed, kernel_of, sparse_twins
from ._structure import Graph, Rewrite


def convert(
    graph: Graph,
    fuser: Fuser,
    fuse: bool,
    ours: list[keras.Layer],
    kernels: Mapping[keras.Layer, Kernel],
    choices: Mapping[keras.Layer, Choice],
    algorithm: str,
    rows: dict[keras.Layer, LayerReport],
    advance: Callable[[], Any],
) -> keras.Model:
    """Notes what it does in `rows`. `ours` are block-sparse already. They may take in more, and lose blocks."""
    rewrites: list[Rewrite] = []
    hidden: dict[keras.Layer, list[keras.Layer]] = {}

    def put(layer: keras.Layer, fusions: list[Fusion], twins: list[keras.Layer]) -> None:
        rewrites.extend(fusion.rewrite(twins) for fusion in fusions)
        if not fusions:
            hidden[layer] = twins
        taken = fusions[0].taken if fusions else {}
        names = tuple(node.operation.name for node in taken.values())
        rows[layer] = replace(rows[layer], skipped=None, folded=names, fused=tuple(taken) if fuse else ())

    for layer in ours:
        fusions = fuser.fuse(layer) if fuse else list(map(Fusion.of_nothing, graph.nodes.get(layer, [])))
        choice = choices.get(layer)
        is_cut = choice and choice.why_dense is None and choice.channel_map.pair_count < layer.channel_map.pair_count
        if choice and is_cut:
            rows[layer] = _with_choice(rows[layer], layer, kernels[layer].taps, choice)
        if is_cut or any(fusion.after for fusion in fusions):
            new_map = choice.channel_map if choice and is_cut else None
            put(layer, fusions, [extended_copy(layer, *_additions(fusions), new_map)])
    # Dense layers ask last, so that none is converted for an add that its other branch would take anyway.
    converted: dict[keras.Layer, list[Fusion]] = {}
    for layer, choice in sorted(choices.items(), key=lambda item: item[1].why_dense is not None):
        if layer in ours:
            continue
        fusions = fuser.fuse(layer) if fuse or choice.why_dense is None else []
        if choice.why_dense is None or any(fusion.after for fusion in fusions):
            converted[layer] = fusions
        else:
            rows[layer] = replace(rows[layer], skipped=choice.why_dense)
            advance()
    orders = channel_orders(graph, converted, choices) if fuse else {}
    for layer, fusions in converted.items():
        kernel, choice, (padding, epilogue) = kernels[layer], choices[layer], _additions(fusions)
        own = "direct" if padding is None and follows_causal_padding(graph, layer) else algorithm
        rows[layer] = _with_choice(rows[layer], layer, kernel.taps, choice)
        put(layer, fusions, sparse_twins(layer, kernel, choice.channel_map, padding, epilogue, own, orders.get(layer)))
        advance()
    return graph.rebuild(rewrites, hidden)


def _additions(fusions: list[Fusion]) -> tuple[Any, Epilogue]:
    return (fusions[0].padding, fusions[0].epilogue) if fusions else (None, Epilogue())


def _kernel_weights(layer: keras.Layer) -> int:
    kernels = [kernel_of(layer), *([layer.depthwise_kernel] if isinstance(layer, SEPARABLE) else [])]
    return sum(math.prod(kernel.shape) for kernel in kernels)


def unchanged(graph: Graph, layer: keras.Layer, reason: str | None) -> LayerReport:
    density = layer.channel_map.density if isinstance(layer, SPARSE) else 1 / groups_of(layer)
    image_axes = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
    sizes: list[Any] = [
        (call.repeats, *(call.input_shape if is_transposed(layer) else call.output_shape)[image_axes])
        for call in graph.calls(layer)
    ]
    is_known = sizes and all(None not in size for size in sizes)
    flops = 2 * _kernel_weights(layer) * sum(map(math.prod, sizes)) if is_known else None
    return LayerReport(layer.name, density, 1.0, flops, flops, reason)


def _with_choice(row: LayerReport, layer: keras.Layer, taps: int, choice: Choice) -> LayerReport:
    weights, channel_map = _kernel_weights(layer), choice.channel_map
    saved = math.prod(kernel_of(layer).shape) - channel_map.pair_count * taps
    flops = row.flops_before and row.flops_before // weights * (weights - saved)
    return replace(
        row, density=channel_map.density, norm_kept=choice.norm_kept, regrouped=choice.regrouped, flops_after=flops
    )
