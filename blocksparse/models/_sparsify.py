"""From stock convolutions to block-sparse ones."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from rich.console import Console
from rich.progress import Progress

from ..core._algorithms import read_algorithm
from ..pruning import Choice, Kernel, LayerReport, Pruning, Report
from ._fusion import Fuser, Fusion, follows_causal_padding
from ._graph import Graph, Rewrite, calls
from ._reordering import channel_orders
from ._stock import (
    SEPARABLE,
    SPARSE,
    extended_copy,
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
    fuse: bool = False,
    algorithm: str = "auto",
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
        fuse: Also takes in residual adds, the activations that the kernels have, and zero padding, and converts a
            dense convolution that can then take in a layer after it. Results stay, but those layers leave the model.
        algorithm: That of the new layers: "auto", or "direct" for plain sums of products.

    >>> dense = keras.Sequential([keras.Input((8, 8, 64)), keras.layers.Conv2D(64, 3, use_bias=False)])
    >>> sparsify(dense, density=0.25, verbose=False).layers[0].channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    pruning = Pruning(density, block, scope, regroup)
    if not isinstance(fuse, bool):
        raise ValueError(f"fuse must be True or False, got {fuse!r}")
    read_algorithm(algorithm)
    graph = Graph(model)
    excluded = read_exclusions(graph, exclude)
    found = find_convolutions(graph, excluded)
    rows = {layer: _unchanged(graph, layer, obstacle) for layer, obstacle in found.items()}
    kernels = {layer: read_kernel(layer) for layer, obstacle in found.items() if obstacle is None}
    ours = [layer for layer in graph.nodes if type(layer) in SPARSE and layer not in excluded] if fuse else []
    fuser = Fuser(graph, excluded, batch_norms=fold_batch_norm, everything=fuse)
    rewrites: list[Rewrite] = []

    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        advance = partial(progress.advance, progress.add_task("Sparsifying", total=2 * len(kernels) + 1))
        # Weight files fix the order of the blocks without `fuse`.
        chosen = pruning.choose(list(kernels.values()), advance, merges=fuse and pruning.block[0] < 8)
        choices = dict(zip(kernels, chosen, strict=True))
        for layer in ours:
            fusion, *_ = fuser.fuse(layer)
            if fusion.after:
                rewrites.append(fusion.rewrite([extended_copy(layer, fusion.padding, fusion.epilogue)]))
                rows[layer] = _with_fusion(rows[layer], fusion, fuse)
        # Dense layers ask last, so that none is converted for an add that its other branch would take anyway.
        converted: dict[keras.Layer, list[Fusion]] = {}
        for layer, choice in sorted(choices.items(), key=lambda item: item[1].why_dense is not None):
            fusions = fuser.fuse(layer) if fuse or choice.why_dense is None else []
            if choice.why_dense is None or any(fusion.after for fusion in fusions):
                converted[layer] = fusions
            else:
                rows[layer] = replace(rows[layer], skipped=choice.why_dense)
                advance()
        orders = channel_orders(graph, converted, choices) if fuse else {}
        for layer, fusions in converted.items():
            fusion, kernel, choice = fusions[0], kernels[layer], choices[layer]
            own = "direct" if fusion.padding is None and follows_causal_padding(graph, layer) else algorithm
            twins = sparse_twins(
                layer, kernel, choice.channel_map, fusion.padding, fusion.epilogue, own, orders.get(layer)
            )
            rewrites += [each.rewrite(twins) for each in fusions]
            rows[layer] = _with_fusion(_with_choice(rows[layer], layer, kernel, choice), fusion, fuse)
            advance()
        sparse = graph.rebuild(rewrites)
        advance()

    report = Report(tuple(rows.values()))
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def _kernel_weights(layer: keras.Layer) -> int:
    kernels = [kernel_of(layer), *([layer.depthwise_kernel] if isinstance(layer, SEPARABLE) else [])]
    return sum(math.prod(kernel.shape) for kernel in kernels)


def _unchanged(graph: Graph, layer: keras.Layer, reason: str | None) -> LayerReport:
    density = layer.channel_map.density if isinstance(layer, SPARSE) else 1 / groups_of(layer)
    image_axes = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
    sizes: list[Any] = [
        (call.repeats, *(call.input_shape if is_transposed(layer) else call.output_shape)[image_axes])
        for call in calls(graph.model, layer)
    ]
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


def _with_fusion(row: LayerReport, fusion: Fusion, fuse: bool) -> LayerReport:
    names = tuple(node.operation.name for node in fusion.taken.values())
    return replace(row, skipped=None, folded=names, fused=tuple(fusion.taken) if fuse else ())
