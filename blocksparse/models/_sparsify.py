"""From stock convolutions to block-sparse ones."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from rich.console import Console
from rich.progress import Progress

from ..pruning import Choice, Kernel, LayerReport, Pruning, Report
from ._graph import Graph, Replacements
from ._stock import (
    SEPARABLE,
    SPARSE,
    find_convolutions,
    groups_of,
    is_transposed,
    kernel_of,
    read_exclusions,
    read_kernel,
    sparse_twins,
)


def sparsify(
    model: keras.Model,
    density: float | None = None,
    block: Any = (16, 16),
    *,
    scope: str = "layer",
    exclude: Any = None,
    regroup: bool = True,
    fold_batch_norm: bool = True,
    verbose: bool = True,
    return_report: bool = False,
) -> Any:
    """A new, uncompiled model with block-sparse layers in place of convolutions, wherever that pays.

    Args:
        model: A Functional or Sequential model, which is left as it is.
        density: The share of the dense kernel to keep, in the strongest blocks. None changes no result: it replaces
            grouped convolutions, and those whose kernels hold blocks of zeros.
        block: (inputs, outputs), or one number for both. The last block of each side may be short.
        scope: "layer" holds each layer to the density. "model" ranks blocks across layers, and holds their total to it.
        exclude: Layers to leave alone, or their names. A nested model stands for all that it holds.
        regroup: Lets blocks take similar channels instead of neighbouring ones, where that keeps clearly more weight.
        fold_batch_norm: Lets a new layer take in the batch norm and ReLU that follow it, which inference gets for free.
        verbose: Shows progress, and prints the report.
        return_report: Returns `(model, report)`.

    >>> dense = keras.Sequential([keras.Input((8, 8, 64)), keras.layers.Conv2D(64, 3, use_bias=False)])
    >>> sparsify(dense, density=0.25, verbose=False).layers[0].channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    pruning = Pruning(density, block, scope, regroup)
    graph = Graph(model)
    excluded = read_exclusions(graph, exclude)
    found = find_convolutions(graph, excluded)
    kernels = {layer: read_kernel(layer) for layer, obstacle in found.items() if obstacle is None}
    replacements: Replacements = {}
    rows = {layer: _unchanged(graph, layer, obstacle) for layer, obstacle in found.items()}

    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        advance = partial(progress.advance, progress.add_task("Sparsifying", total=2 * len(kernels) + 1))
        for (layer, kernel), choice in zip(
            kernels.items(), pruning.choose(list(kernels.values()), advance), strict=True
        ):
            if choice.why_dense is None:
                folded = _foldable(graph, layer, excluded) if fold_batch_norm else []
                twins = sparse_twins(layer, kernel, choice.channel_map, folded[0] if folded else None, len(folded) > 1)
                replacements |= {layer: twins} | dict.fromkeys(folded, ())
                row = _with_choice(rows[layer], layer, kernel, choice)
                rows[layer] = replace(row, folded=tuple(each.name for each in folded))
            else:
                rows[layer] = replace(rows[layer], skipped=choice.why_dense)
            advance()
        sparse = graph.rebuild(replacements)
        advance()

    report = Report(tuple(rows.values()))
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def _foldable(graph: Graph, layer: keras.Layer, excluded: set[keras.Layer]) -> list[keras.Layer]:
    """The batch norm that follows a layer, and the ReLU after that, as far as the layer can take them in."""

    def follower(leader: keras.Layer) -> Any:
        next_layer = graph.sole_follower(leader)
        if not isinstance(next_layer, keras.Layer) or next_layer in excluded or next_layer.activity_regularizer:
            return None
        return next_layer if next_layer.dtype_policy == layer.dtype_policy else None

    norm, rank = follower(layer), layer.rank + 2
    if type(norm) is not keras.layers.BatchNormalization or layer.activity_regularizer is not None:
        return []
    channel_axis = rank - 1 if layer.data_format == "channels_last" else 1
    if layer.activation is not keras.activations.linear or norm.axis % rank != channel_axis:
        return []
    return [norm, activation] if _is_relu(activation := follower(norm)) else [norm]


def _is_relu(layer: Any) -> bool:
    if type(layer) is keras.layers.ReLU:
        return (layer.max_value, layer.negative_slope, layer.threshold) == (None, 0, 0)
    return type(layer) is keras.layers.Activation and layer.activation is keras.activations.relu


def _kernel_weights(layer: keras.Layer) -> int:
    kernels = [kernel_of(layer), *([layer.depthwise_kernel] if isinstance(layer, SEPARABLE) else [])]
    return sum(math.prod(kernel.shape) for kernel in kernels)


def _unchanged(graph: Graph, layer: keras.Layer, reason: str | None) -> LayerReport:
    density = layer.channel_map.density if isinstance(layer, SPARSE) else 1 / groups_of(layer)
    image_axes = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
    sizes: list[Any] = [shapes[not is_transposed(layer)][image_axes] for shapes in graph.call_shapes(layer)]
    is_known = sizes and all(None not in size for size in sizes)
    flops = 2 * _kernel_weights(layer) * sum(map(math.prod, sizes)) if is_known else None
    return LayerReport(layer.name, density, 1.0, flops, flops, reason)


def _with_choice(row: LayerReport, layer: keras.Layer, kernel: Kernel, choice: Choice) -> LayerReport:
    weights, channel_map = _kernel_weights(layer), choice.channel_map
    saved = kernel.dense_size // kernel.groups - channel_map.pair_count * kernel.taps
    flops = row.flops_before and row.flops_before // weights * (weights - saved)
    return replace(
        row, density=channel_map.density, norm_kept=choice.norm_kept, regrouped=choice.regrouped, flops_after=flops
    )
