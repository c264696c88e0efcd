"""Copies of single layers, which share no weight with their source."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .._private import authors_attributes, copy_trainable, layers_within, shallow_copy
from ._holders import leaves_of

_PLAIN_DATA = (type(None), bool, int, float, complex, str, bytes, np.ndarray, np.generic)


def copy_whole(value: Any) -> Any:
    """Of a layer that is built already. Anything else, such as a function or None, serves as it is."""
    if not isinstance(value, keras.Layer):
        return value
    copy = copy_without_state(value)
    if not copy.built:
        copy.build_from_config(value.get_build_config())
    copy_state(value, copy)
    return copy


def copy_without_state(layer: Any) -> Any:
    """A layer with no variables has nothing to keep apart, so it need not rely on its configuration."""
    if not isinstance(layer, keras.Layer):  # an operation, whose configuration may leave out arguments
        return shallow_copy(layer)
    if type(layer) is keras.layers.TimeDistributed:
        return distributed_like(layer, copy_without_state(layer.layer), layer.name)
    is_stateless = not layer.variables
    if is_stateless and (not is_stock(layer) or isinstance(layer, keras.layers.Lambda) or hasattr(layer, "adapt")):
        return shallow_copy(layer)
    try:
        return from_own_config(layer)
    except Exception as problem:  # a user's get_config can raise anything
        if is_stateless:
            return shallow_copy(layer)
        raise ValueError(
            f"layer {layer.name!r} cannot be rebuilt from its configuration. It needs a get_config that gives all "
            f"its arguments. The cause: {problem}"
        ) from problem


def from_own_config(layer: Any, **changes: Any) -> Any:
    """A new layer like this one. Its custom objects are at hand, so they need not be registered for saving."""
    with keras.saving.custom_object_scope(_custom_objects(layer)):
        if not is_stock(layer):
            return type(layer).from_config(layer.get_config() | changes)
        # A stock layer takes its functions as they are. A lambda has no configuration, and a name may mean another.
        bare = shallow_copy(layer)
        for name, value in vars(layer).items():
            if _is_function_argument(name, value):
                vars(bare)[name] = keras.activations.linear if name.endswith("activation") else None
        config = bare.get_config()
        own = {name: value for name in config if _is_function_argument(name, value := getattr(layer, name, None))}
        return type(layer).from_config(config | own | changes)


def distributed_like(wrapper: keras.Layer, layer: keras.Layer, name: str) -> keras.Layer:
    """`layer` in a `TimeDistributed` with the settings of `wrapper`."""
    options = {"dtype": wrapper.dtype_policy, "activity_regularizer": wrapper.activity_regularizer}
    return keras.layers.TimeDistributed(layer, trainable=wrapper.trainable, name=name, **options)


def copy_state(layer: keras.Layer, copy: keras.Layer) -> None:
    """Weights move as saving and loading would move them, since layers such as Normalization derive more from them."""
    if not layer.variables:
        return
    shapes = [[tuple(weight.shape) for weight in each.weights] for each in (layer, copy)]
    parts = layers_within(layer), layers_within(copy)
    if shapes[0] != shapes[1] or len(parts[0]) != len(parts[1]):
        raise ValueError(
            f"layer {layer.name!r} cannot be rebuilt from its configuration: it has {len(parts[0]) - 1} inner layers "
            f"and weights of shapes {shapes[0]}, but its copy has {len(parts[1]) - 1} and {shapes[1]}"
        )
    for part, copied_part in zip(*parts, strict=True):
        store: dict[str, Any] = {}
        part.save_own_variables(store)
        # On JAX two variables would share a buffer, which either model's next step frees.
        copied_part.load_own_variables(
            {key: value.numpy() if isinstance(value, keras.Variable) else value for key, value in store.items()}
        )
        copy_trainable(part, copied_part)
        copied_part.name = part.name  # a custom layer numbers its parts anew
        for variable, copied_variable in zip(_loose_variables(part), _loose_variables(copied_part), strict=True):
            copied_variable.assign(variable.numpy())
        if not is_stock(part):
            vars(copied_part).update(_plain_attributes(part))
    for weight, copied_weight in zip(layer.weights, copy.weights, strict=True):
        copied_weight.trainable = weight.trainable


def is_stock(value: Any) -> bool:
    return str(_definition_of(value).__module__).startswith(("keras.", "blocksparse."))


def _definition_of(value: Any) -> Any:
    """A function itself, and of anything else its class."""
    return value if inspect.isfunction(value) else type(value)


def _is_function_argument(name: str, value: Any) -> bool:
    is_function = name.endswith(("activation", "initializer", "regularizer", "constraint")) and callable(value)
    return is_function and not isinstance(value, keras.Layer)


def _custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """The classes and functions within a layer that are not Keras's, by the names that a configuration has for them."""
    values = [value for part in layers_within(layer) for value in (part, *vars(part).values())]
    custom = {_definition_of(value) for value in values if callable(value) and not is_stock(value)}
    custom = {getattr(definition, "_original_class", definition) for definition in custom}
    return {keras.saving.get_registered_name(definition): definition for definition in custom}


def _loose_variables(layer: keras.Layer) -> list[Any]:
    """Those that are not among the weights."""
    states = keras.tree.flatten(layer.states) if getattr(layer, "stateful", False) and hasattr(layer, "states") else []
    return [*states, *(value for _, value in sorted(vars(layer).items()) if type(value).__name__ == "ResourceVariable")]


def _plain_attributes(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """A custom layer's configuration may miss some, or they may have been drawn at random or changed since."""
    for name, value in authors_attributes(layer).items():
        if (leaves := leaves_of(value)) and all(map(_is_plain_data, leaves)):
            yield name, value


def _is_plain_data(value: Any) -> bool:
    is_constant = (
        keras.ops.is_tensor(value) and not hasattr(value, "assign") and not getattr(value, "requires_grad", False)
    )
    return isinstance(value, _PLAIN_DATA) or is_constant
