"""Loads and saves ONNX models, with errors that say what a bad file is."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from ._operators import DOMAIN

Model: TypeAlias = onnx.ModelProto | str | os.PathLike[str]

# Protocol buffers hold less than 2 GiB. The rest of that is for the nodes.
_MOST_INLINE_BYTES = 2**31 - 2**26
# How other files begin, that people take for ONNX files.
_OTHER_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the model with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as .pt and .keras files are: export the model with `torch.onnx.export` or "
    '`model.export(format="onnx")`',
    b"\x89HDF": 'it is an HDF5 file: export the model with `model.export(format="onnx")`',
    b"\x80": "it is a pickle, as older .pt files are: export the model with `torch.onnx.export`",
}


def load(model: Model, weights: bool = True) -> onnx.ModelProto:
    """A model of the caller's own, which it may change. Without `weights`, those in other files are not read."""
    if isinstance(model, onnx.ModelProto):
        if problem := _what_is_missing(model):
            raise ValueError(f"the model {problem}")
        if weights and (files := weight_files(model)):
            raise ValueError(f"the model's weights are still in {files[0]}: give the model's path, or load them")
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        return copy
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be the path of an ONNX file or an onnx.ModelProto, got {type(model).__name__}")
    proto = _parse(path := Path(model))
    if weights:
        for file in (path.parent / name for name in weight_files(proto)):
            if not file.is_file():
                raise FileNotFoundError(f"{path} keeps its weights in {file}, which is missing: copy both files")
        for tensor in filter(external_data_helper.uses_external_data, _tensors(proto)):
            _load_weights(tensor, path)
    return proto


def save(model: onnx.ModelProto, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """Writes the whole file or nothing.

    With `external_data`, or past 2 GB, the weights go into a file beside it, whose name has `.data` added.
    """
    path = Path(path)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        if external_data or sum(len(tensor.raw_data) for tensor in _tensors(model)) > _MOST_INLINE_BYTES:
            data = weights_path(path)  # `onnx.save` would take the weights out of the caller's model
            ir.save(ir.from_proto(model), Path(folder, path.name), "protobuf", data.name, size_threshold_bytes=1024)
            if Path(folder, data.name).exists():
                Path(folder, data.name).replace(data)
        else:
            Path(folder, path.name).write_bytes(model.SerializeToString())
        Path(folder, path.name).replace(path)


def fill_sparse_initializers(model: onnx.ModelProto) -> None:
    """Makes them dense, as the runtime does, since `onnx_ir` does not read them."""
    for graph in filter(lambda own: isinstance(own, onnx.GraphProto), _graphs(model)):
        for sparse in graph.sparse_initializer:
            values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
            dense = np.zeros(sparse.dims, values.dtype)
            dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values)
            graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")


def is_compiled(model: onnx.ModelProto) -> bool:
    return any(node.domain == DOMAIN for node in model.graph.node)


def weights_path(path: Path) -> Path:
    """Where `save` puts weights that are not in the model's own file."""
    return path.with_name(f"{path.name}.data")


def weight_files(model: onnx.ModelProto) -> list[str]:
    """Those that have not been read, from the model's folder."""
    entries = (
        entry for own in _tensors(model) if external_data_helper.uses_external_data(own) for entry in own.external_data
    )
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        start = file.read(32)
    problem = next((what for magic, what in _OTHER_FILES.items() if start.startswith(magic)), None)
    if not problem:
        try:
            proto = onnx.load(path, "protobuf", load_external_data=False)
            if not (missing := _what_is_missing(proto)):
                return proto
            problem = f"it {missing if start else 'is empty'}: export or download it again"
        except DecodeError:
            problem = "it is cut short, damaged or of another kind: export or download it again"
    raise ValueError(f"{path} is not an ONNX model, since {problem}")


def _what_is_missing(model: onnx.ModelProto) -> str | None:
    if not model.graph.output:
        return "has no graph with outputs"
    return None if model.opset_import else "names no operator set, as a file that is cut short does"


def _load_weights(tensor: onnx.TensorProto, path: Path) -> None:
    file = path.parent / external_data_helper.ExternalDataInfo(tensor).location
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
    except (ValueError, onnx.checker.ValidationError) as problem:
        raise ValueError(f"the weights of {path} cannot be read from {file}: {problem}") from problem
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _graphs(owner: Any) -> Iterator[Any]:
    """The graphs and functions of a model, or a graph, and all those within."""
    if isinstance(owner, onnx.ModelProto):
        inner = [owner.graph, *owner.functions]
    else:
        yield owner
        attributes = (own for node in owner.node for own in node.attribute)
        inner = [graph for own in attributes for graph in ([own.g] if own.HasField("g") else own.graphs)]
    for graph in inner:
        yield from _graphs(graph)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _graphs(model):
        yield from getattr(graph, "initializer", ())
        for attribute in (own for node in graph.node for own in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
