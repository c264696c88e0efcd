"""Custom layers and subclassed models in which some inner layers have been replaced.

Such an object's own configuration would build the old layers again. So it moves to a subclass of its class, whose
configuration also lists the new ones.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import keras

_VERSION = 1
_register = keras.saving.register_keras_serializable("blocksparse", "Converted")


@_register
class Converted:
    name: str
    _original_class: type

    def get_config(self) -> dict[str, Any]:
        original: Any = object.__new__(self._original_class)
        vars(original).update(vars(self))
        parts = [[place, keras.saving.serialize_keras_object(original._layers[place])] for place in original._replaced]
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
        if any(place >= len(holder._layers) for place, _ in config["parts"]):
            raise ValueError(f"layer {holder.name!r} has fewer inner layers than it had when it was saved")
        replace_parts(holder, {place: keras.saving.deserialize_keras_object(part) for place, part in config["parts"]})
        return holder


@cache
def _converted(kind: type) -> Any:
    members = {"__module__": kind.__module__, "_original_class": kind}
    return kind if issubclass(kind, Converted) else _register(type(kind.__name__, (Converted, kind), members))


def is_converted(layer: keras.Layer) -> bool:
    return isinstance(layer, Converted)


def attributes_of(holder: keras.Layer) -> Iterator[tuple[str, Any]]:
    """Those of its author, as against Keras's and the back end's own lists of its parts."""
    own = vars(holder) | vars(holder).get("_modules", {})
    kept = ("_layers", "_modules", "_torch_params", "_trainable_variables", "_non_trainable_variables")
    return ((name, value) for name, value in own.items() if name not in kept and not name.startswith("_self_"))


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [leaf for own in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves_of(own)]
    return [value]


def replace_parts(holder: keras.Layer, parts: Mapping[int, keras.Layer]) -> None:
    """`parts` go by their places among the layers that it holds itself."""
    new_of = {id(holder._layers[place]): part for place, part in parts.items()}
    layers = [new_of.get(id(own), own) for own in holder._layers]

    def replaced(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: replaced(own) for key, own in value.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(replaced, value))
        return list(map(replaced, value)) if isinstance(value, list) else new_of.get(id(value), value)

    was_locked, holder._tracker.locked = (
        holder._tracker.locked,
        False,
    )  # Keras has no public way to change a built layer
    for name, value in attributes_of(holder):
        if any(id(leaf) in new_of for leaf in leaves_of(value)):
            setattr(holder, name, replaced(value))
    holder._tracker.locked = was_locked
    holder._layers[:] = layers
    holder._tracker.stored_ids["layers"] = set(map(id, layers))
    vars(holder)["_replaced"] = sorted({*vars(holder).get("_replaced", ()), *parts})
    kind: type = type(holder)
    object.__setattr__(holder, "__class__", _converted(kind))
