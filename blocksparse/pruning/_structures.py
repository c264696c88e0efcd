"""Finds the tensors in whatever a loader yields or a model returns."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

Path = tuple[Hashable, ...]  # the keys, indices and attribute names that lead to a tensor
_MOST_DEPTH = 8  # objects may refer to each other


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_floating(value: Any) -> bool:
    return is_tensor(value) and "float" in str(value.dtype)


def parts_of(value: Any) -> dict[Any, Any]:
    """The items of a mapping, list or tuple, or an object's attributes. Strings, numbers and layers have none."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if callable(value):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def tensors_in(value: Any, path: Path = ()) -> dict[Path, Any]:
    if is_tensor(value):
        return {path: value}
    parts = parts_of(value) if len(path) < _MOST_DEPTH else {}
    return {at: tensor for key, part in parts.items() for at, tensor in tensors_in(part, (*path, key)).items()}


def floats_in(value: Any) -> dict[Path, Any]:
    return {path: tensor for path, tensor in tensors_in(value).items() if is_floating(tensor)}
