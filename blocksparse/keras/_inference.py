"""A model as a function with its weights built in."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras

from ._private import in_mode, layers_within
from .backends import op_class
from .conversion._stock import SPARSE
from .layers._overrides import overridden


def for_inference(model: keras.Model) -> Callable[[Any], Any]:
    """A compiled function that gives `model(inputs, training=False)`, with the weights as they are now.

    TensorFlow spends over 10 µs of each call on every variable that a `tf.function` reads, which at batch 1 can be half
    of a small network's time. Here they are constants, so later changes to the model's weights do not reach it.

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    >>> float(for_inference(model)(keras.ops.ones((1, 3)))[0, 0])
    3.0
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
    if not model.built:
        raise ValueError(f"model {model.name!r} is not built: begin it with keras.Input, or call it once")
    values = [(weight, weight.numpy()) for weight in model.weights]
    layouts = {own: own._kernel_layout for own in layers_within(model) if isinstance(own, SPARSE) and own.built}

    def infer(inputs: Any) -> Any:
        with keras.StatelessScope(values), ExitStack() as stack:
            for layer, layout in layouts.items():
                if layer._kernel_layout is not layout:  # its blocks have moved since
                    stack.enter_context(overridden(layer, _op=layer._op_for(layout.channel_map), _kernel_layout=layout))
            return model(inputs, **in_mode(model, False))

    return op_class().compiled(infer)
