"""Running a compiled model on the stock ONNX Runtime."""

import os
from typing import Any
from weakref import WeakSet

import onnxruntime

from ..core import _c_api

_registered: WeakSet[Any] = WeakSet()  # options refuse to take the same operators twice


def library_path() -> str:
    """The operator library, for `register_custom_ops_library` in any language.

    It needs `libblocksparse_core.so` from the same folder beside it, and no Python.
    """
    path = _c_api.CORE_LIBRARY.with_name("libblocksparse_onnxruntime.so")
    if not path.exists():
        raise ImportError(f"{path} has not been built; run `make` in a checkout of blocksparse, or `pip install .`")
    return str(path)


class InferenceSession(onnxruntime.InferenceSession):
    """`onnxruntime.InferenceSession` with the operator library registered. `model` may also be a `ModelProto`."""

    def __init__(
        self, model: Any, sess_options: Any = None, providers: Any = None, provider_options: Any = None, **kwargs: Any
    ) -> None:
        options = onnxruntime.SessionOptions() if sess_options is None else sess_options
        if options not in _registered:
            options.register_custom_ops_library(library_path())
            _registered.add(options)
        if not isinstance(model, str | bytes | os.PathLike):
            if not hasattr(model, "SerializeToString"):
                raise TypeError(f"model must be a path, bytes or an onnx.ModelProto, got {type(model).__name__}")
            model = model.SerializeToString()
        super().__init__(model, options, providers or ["CPUExecutionProvider"], provider_options, **kwargs)
