"""A layer's op on each of Keras's back ends. Only the one that Keras uses is ever imported."""

import importlib
from functools import cache

import keras

from ._common import LayerOp, Shape

__all__ = ["BACKENDS", "LayerOp", "Shape", "op_class"]

BACKENDS = ("tensorflow", "jax", "torch")


def op_class() -> type[LayerOp]:
    if (backend := keras.config.backend()) not in BACKENDS:
        raise RuntimeError(
            f"blocksparse's layers run on {', '.join(BACKENDS)}, but Keras is using its {backend!r} back end. Set "
            "KERAS_BACKEND in the environment before Keras is imported."
        )
    return _op_class_on(backend)


@cache  # every read of a weight asks
def _op_class_on(backend: str) -> type[LayerOp]:
    kind: type[LayerOp] = importlib.import_module(f"._{backend}", __name__).Op
    return kind
