"""The defaults and checks that `sparsify` has in every framework."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ._calibration import NARROW_BLOCK
from ._choice import Pruning


class Settings(NamedTuple):
    pruning: Pruning  # which loses nothing if each layer has a density of its own
    scope: str
    block: tuple[int, ...] | None  # as the user gave it
    regroups: bool


def read_settings(density: Any, block: Any, scope: str | None, regroup: bool, calibrates: bool) -> Settings:
    if calibrates and density is None:
        raise ValueError("calibration needs a density: without one nothing is pruned")
    scope = ("model" if calibrates else "layer") if scope is None else scope
    size = (NARROW_BLOCK if calibrates else 16) if block is None else block
    pruning = Pruning(None if isinstance(density, Mapping) else density, size, scope, regroup)
    return Settings(pruning, scope, None if block is None else tuple(pruning.block), bool(regroup))
