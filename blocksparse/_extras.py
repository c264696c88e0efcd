"""Says which of the package's extras brings a module that is missing. `setup.py` defines them."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_OF = {
    "jax": "jax",
    "jaxlib": "jax",
    "keras": "keras",
    "matplotlib": "plot",
    "tensorflow": "tensorflow",
    "torch": "torch",
    **dict.fromkeys(("onnx", "onnx_ir", "onnxruntime", "onnxscript", "PIL", "scipy"), "onnx"),
}
_REMARKS = {
    "keras": ", or '.[tensorflow]' to run Keras on TensorFlow",
    "tensorflow": ". For Keras on another back end, set KERAS_BACKEND to jax or torch instead",
}


@contextmanager
def naming_extras() -> Iterator[None]:
    """Encloses imports of optional packages."""
    try:
        yield
    except ModuleNotFoundError as problem:
        # A part that is missing from an installed package is another fault, which its own message describes.
        if (name := problem.name or "") not in _EXTRA_OF:
            raise
        # The name "blocksparse" on PyPI is another package's, so the command names the folder.
        remedy = f"in blocksparse's source folder, run pip install '.[{_EXTRA_OF[name]}]'{_REMARKS.get(name, '')}"
        raise ModuleNotFoundError(f"this part of blocksparse needs {name}: {remedy}", name=name) from None
