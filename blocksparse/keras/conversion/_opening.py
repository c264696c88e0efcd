"""Restates a model so that more of its work shows as plain convolutions in a graph. Results stay."""

from collections.abc import Collection, Iterator
from typing import Any

import keras
import numpy as np

from ...lut.integers import is_sequence
from .._private import Functional, Node, copy_trainable, in_mode, is_masked, layers_within, nodes_in_order
from ._copies import copy_whole
from ._hidden import is_linear
from ._stock import PLAIN, any_shape, assign_weights
from ._structure import Rewrite, Structure, is_graph, runs_its_graph

_OWN_BEHAVIOUR = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics", "compute_mask")


def is_subclassed(model: Any) -> bool:
    """Whether a model has a `call` of its own."""
    is_unbuilt = isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call
    return isinstance(model, keras.Model) and not runs_its_graph(model) and not is_unbuilt


def enclosed(model: keras.Model, copies: bool = True) -> keras.Model:
    """A graph whose one layer is a subclassed model, or a copy of it."""
    if isinstance(model, Functional | keras.Sequential):
        raise ValueError(
            f"model {model.name!r} cannot be rebuilt, since its class, {type(model).__name__}, replaces the call of a "
            "Functional or Sequential one. Convert keras.Model(model.input, model.output), which has the same layers."
        )
    shapes = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if shapes is None:
        raise ValueError(f"model {model.name!r} has no input shape yet: call it once, with one argument")

    def inputs_like(shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: inputs_like(own) for key, own in shape.items()}
        return (
            list(map(inputs_like, shape)) if is_sequence(shape[0]) else keras.Input(shape[1:], dtype=model.input_dtype)
        )

    inputs = inputs_like(shapes)
    return keras.Model(inputs, (copy_whole(model) if copies else model)(inputs))


def inlined(structure: Structure, excluded: Collection[str]) -> keras.Model:
    """Custom layers become nested Functional models, where those compute the same in training and inference."""
    while rewrites := [
        Rewrite.of(nodes[0], [twin])
        for layer, nodes in structure.nodes.items()
        if len(nodes) == 1 and layer.name not in excluded and (twin := _traced(layer, nodes[0]))
    ]:
        structure = Structure(structure.rebuild(rewrites))
    return structure.model


def _traced(layer: Any, node: Node) -> keras.Model | None:
    if not isinstance(layer, keras.Layer) or is_graph(layer) or node.operation is not layer:
        return None
    if not any(map(is_linear, layers_within(layer)[1:])):
        return None
    base, (source, *others) = keras.Model if isinstance(layer, keras.Model) else keras.Layer, node.arguments.args or [0]
    has_extras = others or layer.activity_regularizer or any(own is not None for own in node.arguments.kwargs.values())
    overrides = any(getattr(type(layer), name, None) is not getattr(base, name, None) for name in _OWN_BEHAVIOUR)
    if has_extras or overrides or not isinstance(source, keras.KerasTensor):
        return None
    copy = copy_whole(layer)

    def trace(training: bool | None) -> keras.Model:
        inputs = keras.Input(
            batch_shape=source.shape, dtype=layer.input_dtype if "float" in source.dtype else source.dtype
        )
        return keras.Model(inputs, copy.call(inputs, **in_mode(layer, training)), name=layer.name)

    try:
        twin = trace(None)
        if not list(_outline(trace(True), True)) == list(_outline(trace(False), False)) == list(_outline(twin, None)):
            return None
        # A symbolic shape holds None where a real one holds a number.
        images = np.random.default_rng(0).random(
            [size or (32 if axis else 2) for axis, size in enumerate(source.shape)]
        )
        images = images.astype(source.dtype)
        got, want = (keras.tree.map_structure(keras.ops.convert_to_numpy, own(images)) for own in (twin, copy))
        keras.tree.map_structure(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want)
    except Exception:  # a user's call can raise anything, as TensorFlow's own ops do on Keras's symbolic tensors
        return None
    copy_trainable(layer, twin)
    return twin if set(map(id, twin.variables)) == set(map(id, copy.variables)) else None


def _outline(model: keras.Model, training: bool | None) -> Iterator[Any]:
    """What its nodes do, and whether any is held to a mode of its own, which a Functional model would override."""
    for node in nodes_in_order(model):
        options = dict(node.arguments.kwargs)
        follows_mode = options.pop("training", None) in (None, training)
        arguments = keras.tree.flatten((node.arguments.args, options))
        operation = node.operation
        settings = (
            operation.get_config() | {"name": None} if not getattr(operation, "variables", None) else id(operation)
        )
        yield follows_mode, type(operation), repr(settings), [repr(getattr(own, "shape", own)) for own in arguments]


def dense_layers_on_images(structure: Structure) -> dict[keras.Layer, int]:
    """With the number of image axes."""
    ranks = {
        layer: {len(call.input_shape) - 2 for call in structure.calls(layer)}
        for layer in structure.replaceable()
        if type(layer) is keras.layers.Dense and not layer.lora_enabled and layer.quantization_mode is None
    }
    return {layer: min(own) for layer, own in ranks.items() if len(own) == 1 and 1 <= min(own) <= len(PLAIN)}


def with_pointwise_convolutions(structure: Structure, excluded: Collection[str]) -> Structure:
    """In place of the `Dense` layers that run on images or sequences."""
    twins = {}
    for layer, rank in dense_layers_on_images(structure).items():
        # A convolution would drop a mask, and a constraint's axes would mean others.
        has_mask = any(is_masked(node.input_tensors[0]) for node in structure.nodes.get(layer, []))
        if layer.name in excluded or has_mask or layer.kernel_constraint is not None:
            continue
        names = ["use_bias", "trainable", "name", "activity_regularizer", "bias_constraint"]
        names.extend(f"{weight}_{part}" for weight in ("kernel", "bias") for part in ("initializer", "regularizer"))
        twin = PLAIN[rank - 1](
            layer.units,
            1,
            data_format="channels_last",
            activation=copy_whole(layer.activation),
            dtype=layer.dtype_policy,
            **{name: getattr(layer, name) for name in names},
        )
        twin.build(any_shape(twin, layer.kernel.shape[0]))
        assign_weights(twin, layer.kernel.numpy().reshape(twin.kernel.shape), layer)
        twins[layer] = twin
    rewrites = [Rewrite.of(node, [twin]) for layer, twin in twins.items() for node in structure.nodes.get(layer, [])]
    hidden = {layer: [twin] for layer, twin in twins.items() if layer not in structure.nodes}
    return Structure(structure.rebuild(rewrites, hidden), looks_inside=True) if twins else structure
