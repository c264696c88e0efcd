"""Subclasses of Functional and Sequential models that leave `call` alone, such as a `Trainer(inputs, outputs)`."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import keras

from .._private import authors_attributes, copy_own_weights
from ._holders import leaves_of, map_leaves


def held_layers(model: keras.Model) -> list[keras.Layer]:
    """Those that its attributes name. Its methods may call them, so each must keep its results."""
    return [leaf for leaf in leaves_of(authors_attributes(model, is_graph=True)) if isinstance(leaf, keras.Layer)]


def copy_attributes(model: keras.Model, copy: keras.Model, copy_layer: Callable[[keras.Layer], keras.Layer]) -> None:
    """Whatever holds state is copied, and anything else is shared."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if value is model:
            return copy
        if inspect.ismethod(value) and isinstance(value.__self__, keras.Layer | keras.Metric):
            return MethodType(value.__func__, copied(value.__self__))
        if callable(value) and getattr(inspect.unwrap(value), "__self__", None) is model:
            raise ValueError(
                f"model {copy.name!r} holds a compiled or wrapped method of its own, {value!r}, which would go on "
                "running the old layers. Decorate the method in its class instead"
            )
        if id(value) not in copies:
            copies[id(value)] = copy_layer(value) if isinstance(value, keras.Layer) else _with_own_state(value, model)
        return copies[id(value)]

    for name, value in authors_attributes(model, is_graph=True).items():
        setattr(copy, name, map_leaves(copied, value))
    copy_own_weights(model, copy, copied, copies)


def refuse_saving_without_graph(copy: keras.Model) -> None:
    """Where the class's constructor builds the layers, a file would open with the old ones, which fit no weight."""

    def refuse() -> NoReturn:
        raise ValueError(
            f"model {copy.name!r} has converted layers, but the configuration of its class would build the old ones. "
            "Save keras.Model(model.input, model.output), or use save_weights"
        )

    try:
        config = repr(copy.get_config())
    except (NotImplementedError, ValueError):  # it cannot be saved anyway
        return
    if "'class_name': 'Blocksparse" not in config and "'layers'" not in config:
        copy.get_config = refuse


def _with_own_state(value: Any, model: keras.Model) -> Any:
    if isinstance(value, keras.Variable):
        copy = keras.Variable(value.numpy(), dtype=value.dtype, trainable=value.trainable, name=value.name)
        copy.regularizer, copy.constraint = value.regularizer, value.constraint
        return copy
    if not isinstance(value, keras.Metric | keras.Optimizer | keras.random.SeedGenerator):
        return value
    try:
        return type(value).from_config(value.get_config())
    except Exception as problem:  # a user's get_config can raise anything
        raise ValueError(
            f"the {type(value).__name__} of model {model.name!r} cannot be rebuilt from its configuration. It needs a "
            f"get_config that gives all its arguments. The cause: {problem}"
        ) from problem
