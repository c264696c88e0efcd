"""Undoes what running a model, or reading a loader, does besides giving its results."""

import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """That of Python and of NumPy."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def keeping_attributes(layers: Iterable[Any]) -> Iterator[list[Any]]:
    """Puts back the layers' attributes, and the items of the containers among them. Gives all the other values."""
    saved: dict[int, tuple[Any, list[Any]]] = {}
    others, waiting = [], [vars(layer) for layer in layers]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | set | deque):
            if id(value) not in saved:
                saved[id(value)] = value, _contents(value)
                waiting += saved[id(value)][1]
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, SimpleNamespace) or (hasattr(value, "__dataclass_fields__") and not callable(value)):
            waiting.append(getattr(value, "__dict__", None))
        else:
            others.append(value)
    try:
        yield others
    finally:
        for container, before in saved.values():
            now = _contents(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                _refill(container, before)


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
