"""Plans from files."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from ..channel_map import ChannelMap
from ..geometry import Axis, Geometry
from ..op_geometry import op_geometry
from ..plan import Plan
from ..quad_tables import QuadBlocks
from ..routing import CudnnRule

_REQUIRED_FIELDS = ("BCK", "TRS", "DHW")
_GEOMETRY_FIELDS = ("TRS", "DHW", "MPQ", "strides", "dilates", "padding")
_INERT_FIELDS = ("debug", "deconv", "cudnn_prefer", "workspace_byte_limit", "algorithm")  # which change no table
_FIELDS = ("BCK", *_GEOMETRY_FIELDS, "cudnn_rule", *_INERT_FIELDS)


class Source(NamedTuple):
    """`plans` has one entry for a JSON file, and one for each block-sparse layer of a model.

    `reach` is a model's fraction of (input, output) pairs that are connected, from the input of its first block-sparse
    layer to the output of its last. It is None where that cannot be told. `int8` has a compiled model's int8 layers.
    """

    plans: dict[str, Plan]
    is_model: bool = False
    reach: float | None = None
    int8: Mapping[str, QuadBlocks] = MappingProxyType({})


def load(path: str | Path, image_size: Any = None) -> Source:
    """Reads a `.keras` model, a compiled `.onnx` one, or a JSON object of the op object's arguments.

    `image_size` serves the layers of a model that leave theirs unknown. A ValueError names the file and the cause.
    """
    path = Path(path)
    if path.suffix.lower() == ".onnx":
        return _read_compiled(path, image_size)
    try:
        if path.suffix.lower() != ".keras":
            if image_size is not None:
                raise ValueError("an image size is for models; this file's is its DHW")
            return Source({path.name: _read_json(path.read_bytes())})
        with path.open("rb") as file:  # before the seconds that importing Keras takes
            if not zipfile.is_zipfile(file):
                raise ValueError("the file is damaged or cut short: a .keras file is a zip archive, and this is not")
        return _read_model(path, image_size)
    except OSError as problem:
        raise ValueError(f"{path}: {problem.strerror or problem}") from problem
    except (ValueError, RecursionError) as problem:
        raise ValueError(f"{path}: {problem}") from problem


def _read_model(path: Path, image_size: Any) -> Source:
    """The planner knows no framework, so it hands the file to the package that does."""
    try:
        from ...keras._inspection import read_model
    except ImportError as problem:
        raise ValueError(
            f"opening a model needs TensorFlow, or another back end of Keras, and the compiled ops: {problem}"
        ) from problem
    plans, reach = read_model(path, image_size)
    return Source(plans, True, reach)


def _read_compiled(path: Path, image_size: Any) -> Source:
    try:
        from ...onnx._inspection import read_model
    except ImportError as problem:
        raise ValueError(f"{path}: opening an ONNX model needs blocksparse's extra [onnx]: {problem}") from problem
    plans, int8 = read_model(path, image_size)
    return Source(plans, True, int8=int8)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"field {name!r} is given twice")
        fields[name] = value
    return fields


def _read_json(data: bytes) -> Plan:
    try:
        fields = json.loads(data, object_pairs_hook=_unique)
    except (json.JSONDecodeError, UnicodeDecodeError) as problem:
        raise ValueError(f"not JSON: {problem}") from problem
    if not isinstance(fields, dict):
        raise ValueError(
            f"must hold an object with the fields {', '.join(_REQUIRED_FIELDS)}, got a {type(fields).__name__}"
        )
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise ValueError(f"field {unknown[0]!r} is unknown; the fields are {', '.join(_FIELDS)}")
    if missing := [name for name in _REQUIRED_FIELDS if name not in fields]:
        raise ValueError(f"field {missing[0]} is missing")
    geometry = op_geometry(**{name: fields[name] for name in _GEOMETRY_FIELDS if name in fields})
    channel_map = _field("BCK", ChannelMap, fields["BCK"])
    rule = _field("cudnn_rule", lambda thresholds: CudnnRule(**thresholds), fields.get("cudnn_rule") or {})
    # The axes that were filled in on the left are of no interest here.
    unused = next((index for index, axis in enumerate(geometry.axes[:2]) if axis != Axis()), 2)
    return Plan(channel_map, Geometry(geometry.axes, 3 - unused, geometry.given_padding_after), rule)


def _field(name: str, read: Any, value: Any) -> Any:
    try:
        return read(value)
    except (ValueError, TypeError) as problem:
        raise ValueError(f"{name}: {problem}") from problem
