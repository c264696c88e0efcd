"""The arguments of `sparsify`, which are the same for every framework."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .core._algorithms import read_algorithm
from .pruning import Pruning
from .pruning._calibration import NARROW_BLOCK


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

    def __post_init__(self) -> None:
        if self.calibrates and self.density is None:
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

    @property
    def calibrates(self) -> bool:
        return self.calibration is not None

    def density_of(self, name: str) -> float | None:
        return self.density.get(name) if isinstance(self.density, Mapping) else self.density

    def pruning(self, density: float | None) -> Pruning:
        block = (NARROW_BLOCK if self.calibrates else 16) if self.block is None else self.block
        return Pruning(density, block, self.scope, self.regroup)
