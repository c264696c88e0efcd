"""The layers inside custom layers and subclassed models, whose calls no graph records."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import keras

from .._private import attributes_of, compute_output_spec, inner_layers, layers_within
from ..layers._overrides import overridden
from ._holders import leaves_of


class Call(NamedTuple):
    """One place where a layer runs. In a `TimeDistributed` it repeats for each step, which may be an unknown number."""

    input_shape: tuple[int | None, ...]
    output_shape: tuple[int | None, ...]
    repeats: int | None


def is_linear(layer: keras.Layer) -> bool:
    """A convolution of any kind, or a `Dense` layer."""
    return isinstance(layer, keras.layers.Dense) or (hasattr(layer, "kernel_size") and hasattr(layer, "use_bias"))


def calls_within(holder: keras.Layer, arguments: Any) -> dict[keras.Layer, list[Call]]:
    """Of the linear layers in it, found by tracing it with a node's arguments."""
    calls: dict[keras.Layer, list[Call]] = {}

    def noting(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            shapes = (tuple(getattr(own, "shape", ())) for own in (next(iter((*args, *kwargs.values()))), outputs))
            calls.setdefault(layer, []).append(Call(next(shapes), next(shapes), 1))
            return outputs

        return noted

    # Given unknown sizes, some back ends trace twice, with stand-ins for them.
    is_known = all(None not in own.shape[1:] for own in arguments.keras_tensors)
    singles = {
        id(own): keras.KerasTensor((own.shape[0] or 1, *own.shape[1:]) if own.shape else (), own.dtype)
        for own in arguments.keras_tensors
    }
    args, kwargs = arguments.fill_in(singles)
    with ExitStack() as stack:
        for layer in filter(is_linear, layers_within(holder)[1:]):
            stack.enter_context(overridden(layer, call=noting(layer, layer.call)))
        compute_output_spec(holder, *args, **kwargs)
    return {layer: [call if is_known else call._replace(repeats=None) for call in own] for layer, own in calls.items()}


def replaceable_parts(holder: keras.Layer) -> Iterator[keras.Layer]:
    """Those that it holds by attributes alone, and none of whose weights it holds as well."""
    leaves = {id(leaf) for leaf in leaves_of(attributes_of(holder))}
    for part in inner_layers(holder):
        if id(part) in leaves and not any(id(weight) in leaves for weight in part.weights):
            yield part
