"""The arguments of `sparsify`, which are the same for every framework."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from .core._algorithms import read_algorithm
from .pruning import Pruning
from .pruning._calibration import NARROW_BLOCK
from .pruning._quads import INT8_BLOCK


@dataclass(frozen=True)
class Settings:
    """Checked, and with the defaults filled in. `blocksparse.sparsify` says what each means."""

    density: float | Mapping[str, float] | None
    block: Any  # None lets calibration choose one for each layer
    scope: Any
    regroup: bool
    fuse: Any
    calibration: Any
    algorithm: str
    verbose: bool
    return_report: bool
    int8: bool = False
    max_change: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.int8, bool):
            raise ValueError(f"int8 must be True or False, got {self.int8!r}")
        if self.max_change is not None:
            self._check_max_change(self.max_change)
        if not self.calibrates and (self.int8 or self.max_change):
            raise ValueError(
                f"{'int8' if self.int8 else 'max_change'} needs calibration: give a few hundred real inputs"
            )
        if self.int8 and self.block is None:
            object.__setattr__(self, "block", INT8_BLOCK)
        if self.calibrates and self.density is None and not (self.int8 or self.max_change):
            raise ValueError("calibration needs a density: without one nothing is pruned")
        if self.fuse is None:
            object.__setattr__(self, "fuse", self.calibrates)
        if self.scope is None:
            object.__setattr__(self, "scope", "model" if self.calibrates else "layer")
        if not isinstance(self.fuse, bool):
            raise ValueError(f"fuse must be True or False, got {self.fuse!r}")
        read_algorithm(self.algorithm)
        for density in [None, *self.density.values()] if isinstance(self.density, Mapping) else [self.density]:
            self.pruning(density)

    def _check_max_change(self, change: Any) -> None:
        if isinstance(change, bool) or not isinstance(change, Real) or not 0 < float(change) < 1:
            raise ValueError(f"max_change must be a number between 0 and 1, such as 0.1 for 10%, got {change!r}")
        if self.density is not None:
            raise ValueError("max_change chooses the density: give one of them, not both")
        if self.scope == "layer":
            raise ValueError('max_change spreads the density over the layers: leave scope="layer" out')

    @property
    def calibrates(self) -> bool:
        return self.calibration is not None

    def density_of(self, name: str) -> float | None:
        return self.density.get(name) if isinstance(self.density, Mapping) else self.density

    def pruning(self, density: float | None) -> Pruning:
        block = (NARROW_BLOCK if self.calibrates else 16) if self.block is None else self.block
        return Pruning(density, block, self.scope, self.regroup)
