"""From stock convolutions to block-sparse ones."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import keras
from rich.console import Console
from rich.progress import Progress

from ...core._algorithms import read_algorithm
from ...pruning import Choice, LayerReport, Pruning, Report
from ...pruning._measurements import hold_out, measure
from ...pruning._settings import read_settings
from ._calibration import calibrate_layers, predictor, samples_for
from ._conversion import convert, unchanged
from ._copies import layers_within
from ._densify import convolution_name, with_stock_layers
from ._fusion import Fuser
from ._holders import Converted
from ._opening import dense_layers_on_images, enclosed, inlined, is_subclassed, with_pointwise_convolutions
from ._stock import SPARSE, find_convolutions, read_exclusions, read_kernel
from ._structure import Graph


def sparsify(
    model: keras.Model,
    density: float | Mapping[str, float] | None = None,
    block: Any = None,
    *,
    scope: str | None = None,
    exclude: Any = None,
    regroup: bool = True,
    fold_batch_norm: bool | None = None,
    verbose: bool = True,
    return_report: bool = False,
    fuse: bool | None = None,
    algorithm: str = "auto",
    calibration: Any = None,
    thorough: bool | None = None,
) -> Any:
    """A new, uncompiled model with block-sparse layers in place of convolutions, wherever that pays.

    Args:
        model: It is left as it is.
        density: The share of the dense kernel to keep, in the strongest blocks. None changes no result: it replaces
            grouped convolutions, and those whose kernels hold blocks of zeros. A dict gives one for each layer name.
        block: (inputs, outputs), or one number for both. The last block of each side may be short. The default is 16,
            and with `calibration` (1, 4), or (1, 16) for the layers where that pays.
        scope: "layer" holds each layer to the density. "model" ranks blocks across layers, and holds their total to it.
            The default is "layer", and with `calibration` "model".
        exclude: Layers to leave alone, or their names. A nested model stands for all that it holds.
        regroup: Lets blocks take similar channels instead of neighbouring ones, where that keeps clearly more weight.
        fold_batch_norm: Lets a new layer take in the batch norm and ReLU that follow it, which inference gets for free.
            They then leave `model.layers`, so the default is that of `fuse`. With `calibration` they come frozen.
        verbose: Shows progress, and prints the report.
        return_report: Returns `(model, report)`.
        fuse: Also takes in residual adds, the activations that the kernels have, and zero padding, and converts a
            dense convolution that can then take in a layer after it. Results stay, but those layers leave the model.
            The default is False, and with `calibration` True.
        algorithm: That of the new layers: "auto", or "direct" for plain sums of products.
        calibration: A few hundred unlabelled inputs, as an array or an iterable of batches. Blocks are then chosen by
            their effect on the outputs, and the weights that stay are fitted anew. `density` is then the share of the
            convolutions' operations that stays.
        thorough: Also converts `Dense` layers on images or sequences, looks into custom layers, and prunes block-sparse
            layers further. The default is True with `fuse`, `calibration`, a dict of densities or a subclassed model.

    >>> dense = keras.Sequential([keras.Input((8, 8, 64)), keras.layers.Conv2D(64, 3, use_bias=False)])
    >>> sparsify(dense, density=0.25, verbose=False).layers[0].channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    calibrates, is_by_name = calibration is not None, isinstance(density, Mapping)
    fuse = calibrates if fuse is None else fuse
    fold_batch_norm = fuse if fold_batch_norm is None else fold_batch_norm
    settings = read_settings(density, block, scope, regroup, calibrates)
    pruning, scope, block = settings.pruning, settings.scope, settings.pruning.block
    thorough = (fuse or calibrates or is_by_name or is_subclassed(model)) if thorough is None else thorough
    for name, flag in {"fuse": fuse, "thorough": thorough}.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be True or False, got {flag!r}")
    read_algorithm(algorithm)
    graph = Graph(enclosed(model) if is_subclassed(model) else model)
    excluded = read_exclusions(model, exclude)
    if calibrates:
        samples, held_out = hold_out(samples_for(graph.model, calibration))
    if thorough or calibrates or is_subclassed(model):
        names = {layer.name for layer in excluded}
        graph = _restated(graph, names, thorough, fuse, calibrates, density)
        if graph.model is not model:
            excluded = {layer for layer in layers_within(graph.model) if layer.name in names}

    found = find_convolutions(graph, excluded)
    rows = {layer: unchanged(graph, layer, obstacle) for layer, obstacle in found.items()}
    ours = [layer for layer in graph.replaceable() if type(layer) in SPARSE and layer not in excluded]
    layers = [layer for layer, obstacle in found.items() if obstacle is None]
    if thorough and density is not None and not calibrates:
        layers += [layer for layer in ours if not layer.lora_enabled]
    rules = dict.fromkeys(layers, pruning)
    if isinstance(density, Mapping):
        names = {layer.name for layer in layers}
        restated = {name: convolution_name(name) for name in density.keys() - names if calibrates}
        density = {restated[name] if restated.get(name) in names else name: own for name, own in density.items()}
        if unknown := density.keys() - names:
            raise ValueError(f"density must name convolutions that can be pruned, got {sorted(unknown, key=str)}")
        rules |= {own: Pruning(density[own.name], block, "layer", regroup) for own in layers if own.name in density}

    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        advance = partial(
            progress.advance, task := progress.add_task("Sparsifying", total=(2 + calibrates) * len(layers) + 1)
        )
        choices: dict[keras.Layer, Choice] = {}
        reasons: dict[keras.Layer, str] = {}
        if calibrates:
            shares = {layer: rule.density for layer, rule in rules.items()}
            wanted = shares if is_by_name or scope == "layer" else pruning.density
            choices, reasons = calibrate_layers(graph, layers, rows, samples, wanted, settings, advance)
            rules = dict.fromkeys(reasons, Pruning(None, block))

        kernels = {layer: read_kernel(layer) for layer in layers}
        for rule in dict.fromkeys(rules.values()):
            own = [layer for layer in rules if rules[layer] is rule]
            # Weight files fix the order of the blocks without `fuse`.
            chosen = rule.choose([kernels[layer] for layer in own], advance, merges=fuse and rule.block[0] < 8)
            choices |= dict(zip(own, chosen, strict=True))
        for layer, reason in reasons.items():
            choices[layer] = choices[layer]._replace(why_dense=choices[layer].why_dense and reason)

        fuser = Fuser(graph, excluded, batch_norms=fold_batch_norm, everything=fuse)
        sparse = convert(
            graph, fuser, fuse, ours, kernels, {own: choices[own] for own in layers}, algorithm, rows, advance
        )
        if calibrates:
            _freeze_folded(sparse, rows.values())
        if thorough:
            _check_custom_layers(sparse)
        if is_subclassed(model):
            sparse = sparse.layers[-1]
        measured = measure(predictor(model), predictor(sparse), held_out) if calibrates else None
        progress.update(task, total=1, completed=1)

    report = Report(tuple(rows.values()), measured, _notes(graph, excluded, thorough) if density is not None else ())
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def _restated(
    graph: Graph, excluded: Collection[str], thorough: bool, fuse: bool, calibrates: bool, density: Any
) -> Graph:
    """The same results, in the form that is easiest to convert. For calibration it is a copy."""
    original = model = graph.model
    if thorough and fuse:
        model = inlined(graph, excluded)
    if calibrates:
        graph = Graph(model)
        ours = [own for own in graph.nodes if thorough and type(own) in SPARSE and own.name not in excluded]
        model = with_stock_layers(graph, ours) if ours or model is original else model
    graph = Graph(model, thorough)
    if not thorough or density is None:
        return graph
    unnamed = {own.name for own in layers_within(model)} - density.keys() if isinstance(density, Mapping) else set()
    return with_pointwise_convolutions(graph, {*excluded, *unnamed})


def _freeze_folded(sparse: keras.Model, rows: Collection[LayerReport]) -> None:
    """The usual loop over `model.layers` would miss them, and calibration folds without being asked."""
    names = {row.name for row in rows if row.has_batch_norm}
    for layer in layers_within(sparse):
        if isinstance(layer, SPARSE) and layer.name in names and layer.batch_norm is not None:
            layer.batch_norm.trainable = False


def _check_custom_layers(sparse: keras.Model) -> None:
    for holder, problem in Graph(sparse, thorough=True).untraceable.items():
        if isinstance(holder, Converted):
            raise ValueError(
                f"layer {holder.name!r} needs its inner layers as they were, so name it in exclude: {problem}"
            ) from problem


def _notes(graph: Graph, excluded: Collection[keras.Layer], thorough: bool) -> tuple[str, ...]:
    """On the layers that do a convolution's work and have no row."""
    names = [layer.name for layer in dense_layers_on_images(graph) if layer not in excluded]
    reason = "a mask, a constraint or no density of their own" if thorough else "thorough=True converts them"
    return (f"{len(names)} Dense layers on images or sequences stay, such as {names[0]!r}: {reason}.",) if names else ()
