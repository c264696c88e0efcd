"""From stock convolutions to block-sparse ones."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from rich.console import Console
from rich.progress import Progress

from ..lut import ChannelMap
from ._graph import Graph, Replacements
from ._pruning import LEAST_INPUTS, Cut, Pruning, lossless_map, own_map, pays
from ._report import LayerReport, Report
from ._stock import SEPARABLE, SPARSE, StockConvolution, find_convolutions, kernel_of, read_exclusions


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
    pruning = Pruning(1 if density is None else density, block, scope, regroup)
    graph = Graph(model)
    excluded = read_exclusions(graph, exclude)
    found = find_convolutions(graph, excluded)
    open_layers = [StockConvolution(layer) for layer, obstacle in found.items() if obstacle is None]
    wide = [each for each in open_layers if each.channels[0] >= LEAST_INPUTS]
    replacements: Replacements = {}
    rows = {layer: _unchanged(graph, layer, obstacle) for layer, obstacle in found.items()}

    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        task = progress.add_task("Sparsifying", total=len(wide) + len(open_layers) + 1)
        advance = partial(progress.advance, task)
        lossless = {each: lossless_map(each, pruning.block) for each in open_layers}
        cuts = pruning.plan({each: lossless[each] for each in wide}, advance)
        for each in open_layers:
            layer, cut = each.layer, cuts.get(each)
            channel_map = lossless[each] if cut is None else cut.channel_map()
            if each.groups > 1 or (each in wide and pays(channel_map, own_map(each))):
                folded = _foldable(graph, layer, excluded) if fold_batch_norm else []
                twins = each.sparse_twins(channel_map, folded[0] if folded else None, relu=len(folded) > 1)
                replacements |= {layer: twins} | dict.fromkeys(folded, ())
                rows[layer] = _changed(rows[layer], each, channel_map, cut, folded)
            else:
                rows[layer] = replace(rows[layer], skipped=_why_no_gain(each, density))
            advance()
        sparse = graph.rebuild(replacements)
        advance()

    report = Report(tuple(rows.values()))
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def _why_no_gain(convolution: StockConvolution, density: float | None) -> str:
    if convolution.channels[0] < LEAST_INPUTS:
        return f"only {convolution.channels[0]} input channels"
    return "too few blocks of zeros" if density is None else "no faster at this density and block size"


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
    density = layer.channel_map.density if isinstance(layer, SPARSE) else 1 / StockConvolution(layer).groups
    is_transposed = hasattr(layer, "output_padding")
    image_axes = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
    sizes: list[Any] = [shapes[not is_transposed][image_axes] for shapes in graph.call_shapes(layer)]
    is_known = sizes and all(None not in size for size in sizes)
    flops = 2 * _kernel_weights(layer) * sum(map(math.prod, sizes)) if is_known else None
    return LayerReport(layer.name, density, 1.0, flops, flops, reason)


def _changed(
    row: LayerReport, convolution: StockConvolution, channel_map: ChannelMap, cut: Cut | None, folded: list[keras.Layer]
) -> LayerReport:
    weights = _kernel_weights(convolution.layer)
    saved = (own_map(convolution).pair_count - channel_map.pair_count) * convolution.taps
    flops = row.flops_before and row.flops_before // weights * (weights - saved)
    row = replace(row, density=channel_map.density, flops_after=flops, folded=tuple(layer.name for layer in folded))
    if cut is None:
        return row
    energy = cut.tiles.sums(convolution.energy())
    norm_kept = math.sqrt(energy[cut.mask].sum() / energy.sum()) if energy.any() else 1.0
    return replace(row, norm_kept=norm_kept, regrouped=any((np.diff(side) < 0).any() for side in cut.tiles))
