"""Block-sparse convolution inside ONNX Runtime: `sparsify` a model, `compile` it, and run it."""

from .._extras import naming_extras

with naming_extras():
    from ._compile import compile
    from ._files import save
    from ._report import CompileReport
    from ._session import InferenceSession, library_path
    from ._sparsify import sparsify

__all__ = ["CompileReport", "InferenceSession", "compile", "library_path", "save", "sparsify"]
