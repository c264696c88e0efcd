"""`sparsify` for Keras models."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras

from ... import _sparsify
from ..._settings import Settings
from ...graph import Graph
from ...pruning import Measurements
from ...pruning._measurements import measure
from ...pruning._network import Network
from ...pruning._samples import Array
from ...pruning._state import keeping_random_state
from .._private import layers_within
from ._densify import convolution_name, with_stock_layers
from ._holders import Converted
from ._network import KerasNetwork
from ._opening import dense_layers_on_images, enclosed, inlined, is_subclassed, with_pointwise_convolutions
from ._reader import Reader
from ._running import keeping_state, keeping_variables, predictor, samples_for
from ._stock import SPARSE, read_exclusions
from ._structure import Structure
from ._writer import write


@keeping_random_state()
def sparsify(
    model: keras.Model,
    density: float | Mapping[str, float] | None = None,
    block: Any = None,
    *,
    scope: str | None = None,
    exclude: Any = None,
    regroup: bool = True,
    fuse: bool | None = None,
    fold_batch_norm: bool | None = None,
    calibration: Any = None,
    algorithm: str = "auto",
    verbose: bool = True,
    return_report: bool = False,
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
        fuse: Lets a layer take in zero padding, a batch norm, a residual add and an activation, and converts a dense
            convolution that can then take in a layer after it. Results stay, but those layers leave the model. The
            default is False, and with `calibration` True.
        fold_batch_norm: The same for just a batch norm and the ReLU after it. The default is that of `fuse`. With
            `calibration` they come frozen.
        calibration: A few hundred unlabelled inputs, as an array or an iterable of batches. Blocks are then chosen by
            their effect on the outputs, and the weights that stay are fitted anew. `density` is then the share of the
            convolutions' operations that stays.
        algorithm: That of the new layers: "auto", or "direct" for plain sums of products.
        verbose: Shows progress, and prints the report.
        return_report: Returns `(model, report)`.

    >>> dense = keras.Sequential([keras.Input((8, 8, 64)), keras.layers.Conv2D(64, 3, use_bias=False)])
    >>> sparsify(dense, density=0.25, verbose=False).layers[0].channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    settings = Settings(density, block, scope, regroup, fuse, calibration, algorithm, verbose, return_report)
    if settings.pruning(None).is_for_int8:
        raise ValueError('Keras has no layers for block="int8": export the model to ONNX, and use blocksparse.onnx')
    structure = Structure(enclosed(model) if is_subclassed(model) else model)
    if settings.calibrates:
        settings = replace(settings, calibration=samples_for(structure.model, calibration))
    excluded = read_exclusions(model, exclude)
    while True:
        try:
            return _sparsify.sparsify(_KerasModel(model, structure, excluded, settings, fold_batch_norm))
        except _NeedsItsLayers as problem:
            excluded |= read_exclusions(model, problem.args)


class _NeedsItsLayers(Exception):
    """Names the inner layers of a custom layer that does not run once they are replaced."""


class _KerasModel(_sparsify.FrontEnd):
    def __init__(
        self, model: keras.Model, structure: Structure, excluded: set[keras.Layer], settings: Settings, folds: Any
    ) -> None:
        self._model, self.samples, names = model, settings.calibration, {layer.name for layer in excluded}
        self._structure = _restated(structure, names, settings)
        if self._structure.model is not model:
            excluded = {layer for layer in layers_within(self._structure.model) if layer.name in names}
        self._excluded, self._folds = excluded, settings.fuse if folds is None else folds
        prunes = settings.density is not None and not settings.calibrates
        self._reader = Reader(self._structure, excluded, settings.fuse, self._folds, prunes)
        self.settings, self.graph, self.layers = settings, self._reader.graph, list(self._reader.layers)
        if isinstance(settings.density, Mapping) and settings.calibrates:
            known = {layer.name for layer in self.layers}
            renamed = {name: convolution_name(name) for name in settings.density if convolution_name(name) in known}
            self.settings = replace(
                settings, density={renamed.get(key, key): own for key, own in settings.density.items()}
            )

    @contextmanager
    def network(self) -> Iterator[Network]:
        with keeping_state(self._structure.model), keeping_variables(self._structure.model):
            yield KerasNetwork(self.graph, self._reader.outputs, self._structure)

    def write(self, graph: Graph) -> keras.Model:
        sparse = write(self._structure, graph, self._reader.tensors, self.settings.algorithm, self.settings.calibrates)
        replaced = {own.name for own in graph.convolutions if own.is_replaced} - {own.name for own in self._excluded}
        for holder in Structure(sparse, looks_inside=True).untraceable:
            if isinstance(holder, Converted) and (names := replaced & {own.name for own in layers_within(holder)}):
                raise _NeedsItsLayers(*names)
        return sparse.layers[-1] if is_subclassed(self._model) else sparse

    def measure(self, sparse: keras.Model, samples: Array) -> Measurements:
        return measure(predictor(self._model), predictor(sparse), samples)

    def notes(self, graph: Graph) -> list[str]:
        names = [layer.name for layer in dense_layers_on_images(self._structure) if layer not in self._excluded]
        notes = []
        if any("batch norm" in own.taken for own in graph.convolutions):
            notes.append("Folded batch norms are not in model.layers. To freeze them, call freeze_batch_norms(model).")
        if names and self.settings.density is not None:
            reason = "a mask, a constraint or no density of their own"
            notes.append(f"{len(names)} Dense layers on images or sequences stay, such as {names[0]!r}: {reason}.")
        return notes


def _restated(structure: Structure, excluded: Collection[str], settings: Settings) -> Structure:
    """The same results, in the form that is easiest to convert. For calibration it is a copy."""
    original = structure.model
    model = inlined(structure, excluded) if settings.fuse else original
    if settings.calibrates:
        structure = Structure(model)
        ours = [own for own in structure.nodes if type(own) in SPARSE and own.name not in excluded]
        model = with_stock_layers(structure, ours) if ours or model is original else model
    structure = Structure(model, looks_inside=True)
    unpruned = {layer.name for layer in layers_within(model) if settings.density_of(layer.name) is None}
    return with_pointwise_convolutions(structure, {*excluded, *unpruned})
