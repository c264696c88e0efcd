"""Pruning during training: when to remove blocks, and which."""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph._cost import is_wide
from ..graph._kernel import Kernel
from ..graph._zeros import lossless_map
from ._choice import Cuts, Pruning
from ._tiles import Mask, held_pairs


class Schedule(NamedTuple):
    """Some updates, evenly spaced from `start` to `end`, which count epochs or steps.

    >>> [Schedule(start=1, end=3, updates=4).progress(epochs) for epochs in (0, 1.7, 2, 9)]
    [0.0, 0.25, 0.5, 1.0]
    """

    start: float
    end: float
    updates: int

    def progress(self, time: float) -> float:
        """The share of the updates that are due."""
        if time >= self.end:
            return 1.0
        return int(self.updates * max(time - self.start, 0) / (self.end - self.start or 1)) / self.updates


class GradualMasks:
    """The weights that each layer still has. They start as the kernels' blocks that are not zero, and only shrink.

    Attributes:
        masks: By the place of each kernel that is wide enough to prune. Each fits the last two axes of its weights.
    """

    def __init__(self, pruning: Pruning, kernels: Sequence[Kernel]) -> None:
        self._pruning = pruning
        self._first_maps = [lossless_map(kernel, pruning.block) for kernel in kernels]
        self._planned: Cuts | None = None
        self.masks: dict[int, Mask] = {
            layer: kernel.within_groups(held_pairs(self._first_maps[layer]))
            for layer, kernel in enumerate(kernels)
            if is_wide(kernel)
        }

    @property
    def gains_nothing(self) -> bool:
        """Whether the first update found that every layer is dense and will stay so."""
        return self._planned == {} and all(self._first_maps[layer].density == 1 for layer in self.masks)

    @property
    def is_at_target(self) -> bool:
        """Blocks are whole, so this may come some updates before the schedule's end."""
        cuts = self._planned
        return cuts is not None and all(self.masks[layer].sum() <= cut.pairs().sum() for layer, cut in cuts.items())

    def update(self, kernels: Sequence[Kernel], progress: float) -> None:
        """Drops the weakest blocks of today's kernels. The density falls as Zhu and Gupta's cubic of the progress."""
        if self.is_at_target:
            return
        for layer, cut in self._pruning.recut(kernels, self._plan(kernels), 1 - (1 - progress) ** 3).items():
            self.masks[layer] = self.masks[layer] & kernels[layer].within_groups(cut.pairs())

    def progress_of(self, kernels: Sequence[Kernel]) -> float:
        """How far an earlier run must have come to leave the zeros that the kernels have."""
        whole = {layer: kernels[layer].dense_size // kernels[layer].groups for layer in self.masks}
        left = {layer: kernels[layer].nonzero_pairs().sum() * kernels[layer].taps for layer in self.masks}
        if left == whole:
            return 0.0
        planned = {layer: cut.pairs().sum() * kernels[layer].taps for layer, cut in self._plan(kernels).items()}
        to_go, in_all = (sum(counts[layer] - planned[layer] for layer in planned) for counts in (left, whole))
        return 1 - float(max(to_go / in_all, 0) ** (1 / 3)) if in_all else 1.0

    def _plan(self, kernels: Sequence[Kernel]) -> Cuts:
        if self._planned is None:
            # The tiles are fixed from here on, since each block of zeros rules out other groupings.
            self._planned = self._pruning.plan(kernels, self._first_maps, is_under_way=True)
        return self._planned
