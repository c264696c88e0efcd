"""Geometry from the arguments of the op objects, which the inspector's JSON shares."""

from typing import Any

from .geometry import Geometry, Window
from .integers import integers, is_sequence
from .limits import MAX_INDEX


def op_geometry(
    TRS: Any, DHW: Any, MPQ: Any = None, strides: Any = 1, dilates: Any = 1, padding: Any = "SAME"
) -> Geometry:
    """Always of rank 3."""
    rank = op_rank(TRS, DHW)
    window = op_window(TRS, strides, dilates, padding, rank)
    return window.on(three("DHW", DHW, rank), None if MPQ is None else three("MPQ", MPQ, rank))


def op_rank(TRS: Any, DHW: Any) -> int:
    return max(len(integers("TRS", TRS)), len(integers("DHW", DHW)))


def op_window(TRS: Any, strides: Any, dilates: Any, padding: Any, rank: int) -> Window:
    return Window(
        three("TRS", integers("TRS", TRS), rank),
        three("strides", strides, rank),
        three("dilates", dilates, rank),
        _window_padding(padding, rank),
    )


def three(name: str, value: Any, rank: int, fill: int = 1, low: int = 1) -> list[int]:
    """A number for each of three axes. A lone number stands for all `rank` axes that are in use."""
    numbers = integers(name, value, None if is_sequence(value) else rank, low)
    return [fill] * (3 - len(numbers)) + list(numbers)


def _window_padding(padding: Any, rank: int) -> str | list[int]:
    if not isinstance(padding, str):
        return three("padding", padding, rank, fill=0, low=-MAX_INDEX)
    if padding.upper() not in ("SAME", "VALID"):
        raise ValueError(f'padding must be "SAME", "VALID" or a number for each axis, got {padding!r}')
    return "half" if padding.upper() == "SAME" else "valid"
