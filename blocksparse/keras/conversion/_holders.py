"""Custom layers and subclassed models in which some inner layers have been replaced.

Such an object's own configuration would build the old layers again. So it is of a subclass of its class, whose
configuration also lists the new ones.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import keras

from .._private import attributes_of, inner_layers, replace_inner_layer, unlocked

_VERSION = 1
_register = keras.saving.register_keras_serializable("blocksparse", "Converted")


@_register
class Converted:
    name: str
    _original_class: type
    _replaced: Sequence[int] = ()  # places among its inner layers

    def get_config(self) -> dict[str, Any]:
        original, layers = _as_class(self._original_class, self), inner_layers(self)
        parts = [[place, keras.saving.serialize_keras_object(layers[place])] for place in self._replaced]
        config = keras.saving.serialize_keras_object(original)
        config.pop("compile_config", None)  # Keras saves it beside this configuration
        return {"version": _VERSION, "name": original.name, "original": config, "parts": parts}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if config.get("version") != _VERSION:
            raise ValueError(f"layer {config.get('name')!r} is damaged, or of a later release; upgrade blocksparse")
        original = dict(config["original"])
        shapes, holder = original.pop("build_config", None), keras.saving.deserialize_keras_object(original)
        if shapes and not holder.built:  # `load_model` would put it off, and some inner layers may not exist before
            holder.build_from_config(keras.saving.deserialize_keras_object(shapes))
        if any(place >= len(inner_layers(holder)) for place, _ in config["parts"]):
            raise ValueError(f"layer {holder.name!r} has fewer inner layers than it had when it was saved")
        holder = as_converted(holder)
        replace_parts(holder, {place: keras.saving.deserialize_keras_object(part) for place, part in config["parts"]})
        return holder


@cache
def _converted(kind: type) -> Any:
    members = {"__module__": kind.__module__, "_original_class": kind}
    return _register(type(kind.__name__, (Converted, kind), members))


def as_converted(holder: keras.Layer) -> keras.Layer:
    """To be used in its place from here on."""
    kind: type = type(holder)
    return holder if isinstance(holder, Converted) else _as_class(_converted(kind), holder)


def _as_class(kind: type, holder: Any) -> Any:
    """A new object with the very same attributes, since closures and bound methods among them refer to the old one."""
    new: Any = object.__new__(kind)
    object.__setattr__(new, "__dict__", vars(holder))
    return new


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [leaf for own in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves_of(own)]
    return [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Gives plain containers, where `keras.tree` would give ones that report to their old layer."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        make = list if isinstance(value, list) else getattr(value, "_make", tuple)
        return make(map_leaves(function, own) for own in value)
    return function(value)


def replace_parts(holder: keras.Layer, parts: Mapping[int, keras.Layer]) -> None:
    """Of a `Converted` one. `parts` go by their places among the layers that it holds itself."""
    layers = inner_layers(holder)
    new_of = {id(layers[place]): part for place, part in parts.items()}
    for place, part in parts.items():
        replace_inner_layer(holder, layers[place], part)
    with unlocked(holder):
        for name, value in attributes_of(holder).items():
            if any(id(leaf) in new_of for leaf in leaves_of(value)):
                setattr(holder, name, map_leaves(lambda leaf: new_of.get(id(leaf), leaf), value))
    vars(holder)["_replaced"] = sorted({*holder._replaced, *parts})
