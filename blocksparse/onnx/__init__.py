"""Block-sparse convolution inside ONNX Runtime: `compile` a model, and run it in an `InferenceSession`."""

from .._extras import naming_extras

with naming_extras():
    from ._compile import compile
    from ._files import save
    from ._report import CompileReport
    from ._session import InferenceSession, library_path

__all__ = ["CompileReport", "InferenceSession", "compile", "library_path", "save"]
