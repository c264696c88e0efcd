"""All that we need of Keras and that it has no public way to do. `setup.py` bounds its version because of this file."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import keras
from keras.src.activations.activations import ReLU as ReluOperation
from keras.src.backend import compute_output_spec
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.models import Functional
from keras.src.ops import nn as operations
from keras.src.ops.numpy import Add as AddOperation

try:
    from keras.src.backend.common.autocast_scope import AutocastScope
except ImportError:  # older releases
    from keras.src.backend.common.variables import AutocastScope

__all__ = ["AddOperation", "AutocastScope", "Functional", "ReluOperation", "compute_output_spec", "operations"]

Node = Any  # Keras's record of one call of a layer or operation

_LISTS_OF_PARTS = ("_layers", "_modules", "_torch_params", "_trainable_variables", "_non_trainable_variables")
_LEFT_BY_RUNS = ("history", "stop_", "_jax_state", "_eval_epoch_iterator", "_compile", "_loss_tracker")


# Layers


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Those that it holds itself, in the order of its weights."""
    return list(layer._layers)


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, and then all that it holds, however deep."""
    return list(layer._flatten_layers())


def replace_inner_layer(holder: keras.Layer, old: keras.Layer, new: keras.Layer) -> None:
    """In Keras's own list, at the same place. The attributes that name it are left to the caller."""
    holder._tracker.replace_tracked_value("layers", old, new)


@contextmanager
def unlocked(layer: keras.Layer) -> Iterator[None]:
    """Meanwhile a built layer takes new weights and layers."""
    was_locked, layer._tracker.locked = layer._tracker.locked, False
    try:
        yield
    finally:
        layer._tracker.locked = was_locked


def copy_trainable(layer: keras.Layer, copy: keras.Layer) -> None:
    """The public property would also overwrite that of each inner layer and weight."""
    copy._trainable = layer.trainable


def in_mode(layer: keras.Layer, training: bool | None) -> dict[str, Any]:
    """The keyword that sets its mode, if it takes one."""
    return {"training": training} if layer._call_has_training_arg else {}


def running_layer() -> keras.Layer | None:
    """The innermost one whose `build` or `call` is under way in this thread."""
    scopes = reversed(get_global_attribute("name_scope_stack") or ())
    return next((scope.caller for scope in scopes if isinstance(scope.caller, keras.Layer)), None)


def shallow_copy(layer: Any) -> Any:
    """With calls of its own, so that its `output` is in the new model. `copy.copy` would go through saving."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), _inbound_nodes=[], _outbound_nodes=[], _losses=[], _loss_ids=set())
    return copy


def attributes_of(holder: keras.Layer) -> dict[str, Any]:
    """All but Keras's and the back end's own lists of its parts."""
    every = vars(holder) | vars(holder).get("_modules", {})
    return {name: own for name, own in every.items() if name not in _LISTS_OF_PARTS and not name.startswith("_self_")}


def authors_attributes(layer: keras.Layer, is_graph: bool = False) -> dict[str, Any]:
    """What its class adds to Keras's `Layer` or `Model`, or if it `is_graph` to a Functional or Sequential one."""
    known, by_runs = _bare_attributes(isinstance(layer, keras.Model), is_graph), _LEFT_BY_RUNS if is_graph else ()
    return {name: own for name, own in attributes_of(layer).items() if not (name in known or name.startswith(by_runs))}


@cache
def _bare_attributes(is_model: bool, is_graph: bool) -> frozenset[str]:
    bare = [type("Bare", (keras.Model if is_model else keras.Layer,), {})(name="bare")]
    if is_model:
        bare[0].compile(optimizer=None, jit_compile=False)
    if is_graph:
        inputs, layer = keras.Input((1,), name="bare"), keras.layers.Identity(name="identity")
        bare += keras.Model(inputs, layer(inputs), name="bare"), keras.Sequential([inputs, layer], name="bare")
    return frozenset(name for own in bare for name in vars(own))


def copy_own_weights(
    layer: keras.Layer, copy: keras.Layer, copied: Callable[[Any], Any], done: Mapping[int, Any]
) -> None:
    """Those whose ids are not `done`, as `add_weight` leaves them where no attribute names them."""
    for weight in (*layer._trainable_variables, *layer._non_trainable_variables):
        if id(weight) not in done:
            copy._track_variable(copied(weight))


# Graphs


def wired(model: keras.Model) -> Any:
    """The Functional model that holds its graph. A Sequential one has None until it knows its input's shape."""
    return model._functional if isinstance(model, keras.Sequential) else model


def nodes_in_order(model: keras.Model) -> list[Node]:
    """Each comes after those that it reads from."""
    by_depth = wired(model)._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def producer_of(tensor: keras.KerasTensor) -> Any:
    return tensor._keras_history.operation


def is_masked(tensor: keras.KerasTensor) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def made_like(model: keras.Model, base: Any, *graph: Any) -> keras.Model:
    """Of the same class, around other layers. Its own constructor may take anything, or build the old ones."""
    kind: Any = type(model)
    copy = kind.__new__(kind)
    base.__init__(copy, *graph, name=model.name)
    vars(copy)["_auto_config"] = model._auto_config
    copy_trainable(model, copy)
    return copy


# Training


def live_objects(*kinds: type) -> list[Any]:
    """The last resort where a framework keeps no list of its objects. It visits the whole heap, so it is rare."""
    classes = list(kinds)
    for kind in classes:
        classes += kind.__subclasses__()
    return [own for own in gc.get_referrers(*classes) if type(own) in classes]  # each object refers to its class


def callbacks_beside(callback: keras.callbacks.Callback) -> list[Any]:
    """All of its `fit`, and their `CallbackList`. Keras tells none of the others, but gives all the same `params`."""
    found = live_objects(keras.callbacks.Callback) if callback.params else []
    return [own for own in found if vars(own).get("params") is callback.params]


def resumes_from_backup(model: keras.Model) -> bool:
    return getattr(model, "_initial_epoch", None) is not None


def reset_steps(model: keras.Model) -> None:
    """Has `fit`, `evaluate` and `predict` trace the model again."""
    model.train_function = model.test_function = model.predict_function = None
    model.make_train_function()  # `fit` may be past the point where it would


def wrap_steps(model: keras.Model, training: Callable[..., Any], others: Callable[..., Any]) -> None:
    """Until `reset_steps`. A wrapper gets the step's function and its arguments. No callback is ever shown a batch."""
    reset_steps(model)
    model.make_test_function()
    model.make_predict_function()
    model.train_function = partial(training, model.train_function)
    model.test_function = partial(others, model.test_function)
    model.predict_function = partial(others, model.predict_function)


def has_wrapped_steps(model: keras.Model) -> bool:
    return isinstance(model.train_function, partial)


def optimizer_state_of(weight: keras.Variable, optimizer: Any) -> list[keras.Variable]:
    """The variables that have an element for each of the weight's."""
    parts = getattr(optimizer, "optimizers", None) or [getattr(optimizer, "inner_optimizer", None)]
    found = [state for part in parts if part is not None for state in optimizer_state_of(weight, part)]
    weights = getattr(optimizer, "_trainable_variables", [])
    for place in (place for place, own in enumerate(weights) if own is weight):
        for name, values in vars(optimizer).items():
            if isinstance(values, dict):
                found.append(values.get(weight.path))
            elif isinstance(values, list) and len(values) == len(weights) and name != "_variables":
                found.append(values[place])
    states = (own for own in found if isinstance(own, keras.Variable) and own is not weight)
    return list({id(own): own for own in states if own.shape == weight.shape}.values())
