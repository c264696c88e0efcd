"""For the inspector: the plans of a saved Keras model, and how far its channels reach."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from ..lut import Plan
from ._private import Functional, inner_layers, nodes_in_order, wired
from .conversion._structure import calls, is_graph
from .layers import BlocksparseConvTranspose
from .layers._base import BaseConv

Reach = NDArray[np.bool_]  # the first block-sparse layer's inputs by a tensor's channels
_UNREACHED: Reach = np.zeros((0, 0), bool)

# Layers whose channel c depends on the channels c of their inputs alone.
_CHANNELWISE = (
    *("Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "Identity", "Rescaling", "Resizing", "BatchNormalization"),
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Gaussian", "Dropout", "SpatialDropout"),
    *("MaxPooling", "AveragePooling", "Global", "UpSampling", "ZeroPadding", "Cropping"),
)


def read_model(path: Path, image_size: Any) -> tuple[dict[str, Plan], float | None]:
    try:
        model = keras.saving.load_model(path.resolve(), compile=False)
    except Exception as problem:  # Keras lets through whatever a damaged archive raises
        raise ValueError(f"Keras cannot open it: {_first_cause(problem)}") from problem
    plans = {
        name: _plan(name, layer, _input_shape(model, layer), image_size) for name, layer in _sparse_layers(model, "")
    }
    if not plans:
        raise ValueError("the model has no block-sparse layer")
    tracer = _Tracer()
    tracer.through_model(model, None)
    return plans, None if tracer.last is None else float(tracer.last.mean())


def _first_cause(problem: BaseException) -> str:
    """Keras wraps a layer's complaint in one of its own for each model around it, with the whole configuration."""
    return str(problem).rpartition("Exception encountered: ")[2].strip().partition("\n")[0]


def _sparse_layers(owner: Any, prefix: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for layer in inner_layers(owner):
        name = prefix + layer.name
        found += [(name, layer)] if isinstance(layer, BaseConv) else _sparse_layers(layer, f"{name}/")
    return found


def _input_shape(model: Any, layer: Any) -> tuple[int | None, ...]:
    """Of its first call. `sparsify` builds layers for any size, so that of the build is only the last resort."""
    shapes = [call.input_shape for call in calls(model, layer)] if is_graph(model) else []
    return shapes[0] if shapes else tuple((layer.get_build_config() or {}).get("input_shape", ()))


def _plan(name: str, layer: Any, input_shape: tuple[int | None, ...], image_size: Any) -> Plan:
    """A transposed layer's plan is that of the convolution that runs the other way."""
    if not layer.built:
        raise ValueError(f"layer {name} is not built")
    size = layer._image_size(input_shape)
    if None in size:
        if image_size is None:
            raise ValueError(f"layer {name} takes images of any size: give one, as in --image 32x32")
        size = layer._window.on(image_size, output_size=1).input_size
    if isinstance(layer, BlocksparseConvTranspose):
        size = layer._output_size(layer._window, size)
    return Plan(layer._kernel_map(), layer._window.on(size), layer.cudnn_rule)


class _Tracer:
    """Follows channels from the first block-sparse layer. None stands for a tensor that it cannot follow."""

    def __init__(self) -> None:
        self.origins = 0
        self.last: Reach | None = None

    def through_model(self, model: Any, inputs: list[Reach | None] | None) -> list[Reach | None]:
        graph = wired(model)
        if not isinstance(graph, Functional):
            self.origins, self.last = -1, None  # a subclass hides how its layers connect
            return [None]
        known = dict(zip(map(id, graph.inputs), inputs or [_UNREACHED] * len(graph.inputs), strict=True))
        for node in (node for node in nodes_in_order(model) if not node.is_input):
            given = [known.get(id(tensor)) for tensor in node.input_tensors]
            is_model = isinstance(node.operation, keras.Model)
            results = self.through_model(node.operation, given) if is_model else [self._through(node, given)]
            known.update(zip(map(id, node.outputs), results, strict=False))
        return [known.get(id(tensor)) for tensor in graph.outputs]

    def _through(self, node: Any, given: list[Reach | None]) -> Reach | None:
        layer = node.operation
        if isinstance(layer, BaseConv):
            if self.origins == 0:
                self.origins = layer.channel_map.in_channels
                given = [np.eye(self.origins, dtype=bool), *given[1:]]
            source, *residual = given
            self.last = None if source is None or self.origins < 0 else self._through_blocks(source, layer.channel_map)
            for reach in residual:
                if self.last is not None and (reach is None or reach.size):
                    self.last = self.last | reach if reach is not None and reach.shape == self.last.shape else None
            return self.last
        if len(reaches := [reach for reach in given if reach is not None]) < len(given):
            return None
        if not (reached := [reach for reach in reaches if reach.size]):
            return _UNREACHED
        kind, shape = type(layer).__name__, node.outputs[0].shape
        first = getattr(layer, "data_format", "channels_last") == "channels_first"
        if kind.startswith("DepthwiseConv"):
            return np.repeat(reached[0], layer.depth_multiplier, axis=1)
        if kind.startswith(("Conv1D", "Conv2D", "Conv3D", "SeparableConv")):
            groups = getattr(layer, "groups", 1)
            mixed = reached[0].reshape(self.origins, groups, -1).any(axis=2)
            return np.repeat(mixed, shape[1 if first else -1] // groups, axis=1)
        is_last = reached[0].shape[1] == node.input_tensors[0].shape[-1]
        if kind == "Dense" and is_last:
            return np.repeat(reached[0].any(axis=1, keepdims=True), shape[-1], axis=1)
        if kind == "Concatenate" and layer.axis in (-1, len(shape) - 1) and is_last:
            blanks = [np.zeros((self.origins, tensor.shape[-1]), bool) for tensor in node.input_tensors]
            return np.hstack([own if np.size(own) else blank for own, blank in zip(reaches, blanks, strict=True)])
        if kind.startswith(_CHANNELWISE) and len({reach.shape for reach in reached}) == 1:
            return np.array(np.logical_or.reduce(reached))
        return None

    def _through_blocks(self, reach: Reach, channel_map: Any) -> Reach | None:
        result = np.zeros((self.origins, channel_map.out_channels), bool)
        if reach.size and reach.shape[1] != channel_map.in_channels:
            return None
        for inputs, outputs in channel_map.blocks if reach.size else ():
            result[:, outputs] |= reach[:, inputs].any(axis=1, keepdims=True)
        return result
