"""Runs a Keras model on samples, and leaves no trace in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from ...pruning._calibration import MOST_SAMPLES
from ...pruning._outputs import Outputs
from ...pruning._samples import Array, Input, read_samples
from ...pruning._state import keeping_attributes, keeping_random_state
from ...pruning._structures import floats_in
from .._private import in_mode, layers_within
from ._copies import is_stock


def samples_for(model: keras.Model, data: Any) -> Array:
    with keeping_random_state():
        samples = read_samples("calibration", data, input_of(model, "calibration"), MOST_SAMPLES)
    with np.errstate(all="ignore"):
        cast = samples.astype(dtype := model.inputs[0].dtype, copy=False)
    if not (np.isfinite(cast).all() if "float" in dtype else np.array_equal(cast, samples)):
        raise ValueError(
            f"calibration holds values from {samples.min():g} to {samples.max():g} that the model's input, of type "
            f"{dtype}, cannot hold. Give the samples as the model gets them"
        )
    return cast


def input_of(model: keras.Model, name: str) -> Input:
    if (inputs := getattr(model, "inputs", None)) is None:  # a subclass knows at most the rank of its first call
        shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
        if isinstance(shape, tuple | list) and all(isinstance(size, int | None) for size in shape):
            return Input(takes=lambda batch: batch.ndim == len(shape))
        return Input()
    if len(inputs) != 1:
        raise ValueError(f"{name} needs a model with one input, but {model.name!r} has {len(inputs)}")
    return Input(tuple(inputs[0].shape[1:]), _key_of(model) or inputs[0].name)


def _key_of(model: keras.Model) -> str | None:
    """That of its input, if it takes a dict."""
    given = getattr(model, "input", None) if getattr(model, "inputs", None) else None
    return next(iter(given)) if isinstance(given, dict) else None


@contextmanager
def keeping_state(model: keras.Model) -> Iterator[None]:
    """Puts back what custom layers keep on themselves as they run, and the global random generators."""
    custom = [layer for layer in layers_within(model) if layer.built and not is_stock(layer)]
    with keeping_attributes(custom), keeping_random_state():
        yield


@contextmanager
def keeping_variables(model: keras.Model) -> Iterator[None]:
    """Those that a layer may update even in inference."""
    saved = [(own, own.numpy().copy()) for own in model.non_trainable_variables]
    try:
        yield
    finally:
        for variable, value in saved:
            if not np.array_equal(variable.numpy(), value):
                variable.assign(value)


def predictor(model: keras.Model) -> Callable[[Array], Outputs]:
    """Compiled. It leaves the model's variables, attributes and own `predict_function` alone."""
    with keeping_random_state():
        own = _Frozen(model)
    own.jit_compile = keras.config.backend() == "jax"
    shapes: set[tuple[int, ...]] = set()

    def predict(batch: Array) -> Outputs:
        # Python runs only while a new shape is traced, and the calls after that are timed.
        is_compiled = batch.shape in shapes and keras.config.backend() != "torch"
        shapes.add(batch.shape)
        with nullcontext() if is_compiled else keeping_state(model):
            return floats_in(own.predict_on_batch(batch))

    return predict


class Floats(keras.Model):
    """A list of a model's floating-point outputs in inference, in float32."""

    def __init__(self, inner: keras.Model) -> None:
        super().__init__(name="floats", autocast=False)
        self.inner, self.built = inner, True

    def call(self, images: Any) -> Any:
        inputs = {key: images} if (key := _key_of(self.inner)) else images
        outputs = self.inner(inputs, **in_mode(self.inner, False))
        return [keras.ops.cast(own, "float32") for own in floats_in(keras.tree.flatten(outputs)).values()]


class _Frozen(Floats):
    """Drops the updates that a layer makes even in inference, as a batch norm called with `training=True` does."""

    def call(self, images: Any) -> Any:
        is_traced = keras.config.backend() == "jax"  # where the variables' values come from an enclosing scope
        with keras.StatelessScope([(own, own.value) for own in self.variables] if is_traced else None):
            return super().call(images)
