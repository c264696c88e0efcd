"""From stock convolutions to block-sparse ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from rich.console import Console
from rich.progress import Progress

from ..core._algorithms import read_algorithm
from ..pruning import Choice, Kernel, LayerReport, Pruning, Report
from ..pruning._calibration import DEFAULT_BLOCK, Calibrated
from ..pruning._measurements import hold_out, measure
from ._calibration import calibrate_layers, samples_for
from ._copies import layers_within
from ._fusion import Fuser, Fusion, follows_causal_padding
from ._graph import Graph, Rewrite, calls
from ._network import obstacle_to_calibration, predictor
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
    density: float | Mapping[str, float] | None = None,
    block: Any = None,
    *,
    scope: str | None = None,
    exclude: Any = None,
    regroup: bool = True,
    fold_batch_norm: bool = True,
    verbose: bool = True,
    return_report: bool = False,
    fuse: bool | None = None,
    algorithm: str = "auto",
    calibration: Any = None,
) -> Any:
    """A new, uncompiled model with block-sparse layers in place of convolutions, wherever that pays.

    Args:
        model: A Functional or Sequential model, which is left as it is.
        density: The share of the dense kernel to keep, in the strongest blocks. None changes no result: it replaces
            grouped convolutions, and those whose kernels hold blocks of zeros. A dict gives one for each layer name.
        block: (inputs, outputs), or one number for both. The last block of each side may be short. The default is 16,
            and with `calibration` (1, 4).
        scope: "layer" holds each layer to the density. "model" ranks blocks across layers, and holds their total to it.
            The default is "layer", and with `calibration` "model".
        exclude: Layers to leave alone, or their names. A nested model stands for all that it holds.
        regroup: Lets blocks take similar channels instead of neighbouring ones, where that keeps clearly more weight.
        fold_batch_norm: Lets a new layer take in the batch norm and ReLU that follow it, which inference gets for free.
        verbose: Shows progress, and prints the report.
        return_report: Returns `(model, report)`.
        fuse: Also takes in residual adds, the activations that the kernels have, and zero padding, and converts a
            dense convolution that can then take in a layer after it. Results stay, but those layers leave the model.
            The default is False, and with `calibration` True.
        algorithm: That of the new layers: "auto", or "direct" for plain sums of products.
        calibration: A few hundred unlabelled inputs, as an array or an iterable of batches. Blocks are then chosen by
            their effect on the outputs, and the weights that stay are fitted anew. `density` is then the share of the
            convolutions' operations that stays.

    >>> dense = keras.Sequential([keras.Input((8, 8, 64)), keras.layers.Conv2D(64, 3, use_bias=False)])
    >>> sparsify(dense, density=0.25, verbose=False).layers[0].channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    calibrates, is_by_name = calibration is not None, isinstance(density, Mapping)
    fuse = calibrates if fuse is None else fuse
    block = (DEFAULT_BLOCK if calibrates else 16) if block is None else block
    scope = ("model" if calibrates else "layer") if scope is None else scope
    pruning = Pruning(None if isinstance(density, Mapping) else density, block, scope, regroup)
    if not isinstance(fuse, bool):
        raise ValueError(f"fuse must be True or False, got {fuse!r}")
    if calibrates and density is None:
        raise ValueError("calibration needs a density: without one nothing is pruned")
    read_algorithm(algorithm)
    graph = Graph(model)
    excluded = read_exclusions(graph.model, exclude)
    if calibrates:
        samples, held_out = hold_out(samples_for(model, "calibration", calibration))
        graph = Graph(graph.rebuild([]))  # whose weights may change
        names = {layer.name for layer in excluded}
        excluded = {layer for layer in layers_within(graph.model) if layer.name in names}
    found = find_convolutions(graph, excluded)
    rows = {layer: _unchanged(graph, layer, obstacle) for layer, obstacle in found.items()}
    layers = [layer for layer, obstacle in found.items() if obstacle is None]
    rules = dict.fromkeys(layers, pruning)
    if isinstance(density, Mapping):
        if unknown := density.keys() - {layer.name for layer in layers}:
            raise ValueError(f"density must name convolutions that can be pruned, got {sorted(unknown, key=str)}")
        rules |= {own: Pruning(density[own.name], block, "layer", regroup) for own in layers if own.name in density}

    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        advance = partial(progress.advance, task := progress.add_task("Sparsifying", total=2 * len(layers) + 1))
        fitted: dict[keras.Layer, Calibrated] = {}
        if calibrates:
            obstacles = {layer: obstacle_to_calibration(graph, layer) for layer in layers}
            taken = {layer: rules[layer].density for layer in layers if obstacles[layer] is None}
            progress.update(task, total=2 * len(layers) + 2 * len(taken) + 1)
            wanted = taken if is_by_name or scope == "layer" else _share_of(taken, rows, pruning.density)
            fitted = calibrate_layers(graph, list(taken), samples, wanted, pruning.block, advance)
            rules = dict.fromkeys((layer for layer in layers if layer not in fitted), Pruning(None, block))

        kernels = {layer: read_kernel(layer) for layer in layers}
        choices = {layer: own.choice for layer, own in fitted.items()}
        for rule in dict.fromkeys(rules.values()):
            own = [layer for layer in rules if rules[layer] is rule]
            # Weight files fix the order of the blocks without `fuse`.
            chosen = rule.choose([kernels[layer] for layer in own], advance, merges=fuse and rule.block[0] < 8)
            choices |= dict(zip(own, chosen, strict=True))
        choices = {layer: choices[layer] for layer in layers}
        for layer in layers if calibrates else ():
            rows[layer] = replace(rows[layer], error=fitted[layer].error if layer in fitted else None)
            if choices[layer].why_dense and obstacles[layer]:
                choices[layer] = choices[layer]._replace(why_dense=obstacles[layer])

        fuser = Fuser(graph, excluded, batch_norms=fold_batch_norm, everything=fuse)
        ours = [layer for layer in graph.nodes if type(layer) in SPARSE and layer not in excluded] if fuse else []
        sparse = _convert(graph, fuser, fuse, ours, kernels, choices, algorithm, rows, advance)
        measured = measure(predictor(model), predictor(sparse), held_out) if calibrates else None
        advance()

    report = Report(tuple(rows.values()), measured)
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def _convert(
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
    """Notes what it does in `rows`. `ours` are block-sparse already, and may take in more."""
    rewrites: list[Rewrite] = []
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
        twins = sparse_twins(layer, kernel, choice.channel_map, fusion.padding, fusion.epilogue, own, orders.get(layer))
        rewrites += [each.rewrite(twins) for each in fusions]
        rows[layer] = _with_fusion(_with_choice(rows[layer], layer, kernel, choice), fusion, fuse)
        advance()
    return graph.rebuild(rewrites)


def _share_of(taken: Mapping[keras.Layer, float], rows: Mapping[keras.Layer, LayerReport], density: float) -> float:
    """The layers that are pruned make up for those that are not, where the image's size says how much those cost."""
    own, every = (Report(tuple(rows[layer] for layer in layers)).flops_before for layers in (taken, rows))
    return density if not own or not every else 1 - (1 - density) * every / own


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
