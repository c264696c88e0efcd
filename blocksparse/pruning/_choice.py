"""Which blocks of which layers to keep, at once or a few at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ..graph._cost import PAYS, is_wide, pays, pays_as_one_call
from ..graph._kernel import Kernel
from ..graph._zeros import lossless_map, why_no_gain
from ..lut import ChannelMap
from ..lut.integers import integers
from ._quads import INT8_BLOCK
from ._regroup import kept_share, recover, regroup
from ._tiles import Mask, Tiles, held_pairs, strongest

# Scattered channels rule out some kernels, so regrouping must keep this much more of a layer's energy.
_LEAST_REGROUPING_GAIN = 0.05


class Choice(NamedTuple):
    """The blocks that one layer keeps."""

    channel_map: ChannelMap
    norm_kept: float = 1.0  # the kernel's Euclidean norm within the blocks, over the whole kernel's
    regrouped: bool = False
    why_dense: str | None = None  # set where the layer stays as it is


class Cut(NamedTuple):
    """A layer's tiles, and which of them stay."""

    tiles: Tiles
    mask: Mask

    def channel_map(self, merges: bool = False) -> ChannelMap:
        return self.tiles.channel_map(self.mask, merges)

    def pairs(self) -> Mask:
        return self.tiles.pairs(self.mask)

    def choice(self, kernel: Kernel, merges: bool) -> Choice:
        energy = self.tiles.sums(kernel.energy())
        norm_kept = math.sqrt(energy[self.mask].sum() / energy.sum()) if energy.any() else 1.0
        return Choice(self.channel_map(merges), norm_kept, self.tiles.is_regrouped())


# By each layer's place in a sequence of kernels.
Cuts = dict[int, Cut]


class Pruning:
    """The rules for keeping blocks. The arguments are those of `sparsify`."""

    def __init__(
        self, density: float | None = None, block: Any = (16, 16), scope: str = "layer", regroup: bool = True
    ) -> None:
        self._is_lossless = density is None
        share: Any = 1 if density is None else density
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise ValueError(f"density must be a number above 0 and at most 1, got {density!r}")
        if scope not in ("layer", "model"):
            raise ValueError(f'scope must be "layer" or "model", got {scope!r}')
        self.is_for_int8 = isinstance(block, str) and block == INT8_BLOCK
        self.density, self.block = float(share), integers("block", (4, 1) if self.is_for_int8 else block, 2)
        self._ranks_across_layers, self._regroups = scope == "model", bool(regroup)

    def choose(
        self,
        kernels: Sequence[Kernel],
        advance: Callable[[], None] = lambda: None,
        *,
        merges: bool = False,
        positions: Mapping[Kernel, int | None] | None = None,
    ) -> list[Choice]:
        """A choice for each kernel. Calls `advance` once for each, for a progress bar.

        If it `merges`, the blocks of the same outputs become one, which keeps the tables of tiny blocks small.
        `positions` is for layers that each run as a call of their own: at how many positions they apply their kernel.
        """
        lossless = [lossless_map(kernel, self.block) for kernel in kernels]
        cuts, positions = self.plan(kernels, lossless, advance, positions=positions), positions or {}
        too_dense = "too few blocks of zeros" if self._is_lossless else "no faster at this density and block size"
        choices = []
        for layer, kernel in enumerate(kernels):
            choice = cuts[layer].choice(kernel, merges) if layer in cuts else Choice(lossless[layer])
            reason = why_no_gain(kernel, choice.channel_map, positions.get(kernel), too_dense)
            choices.append(Choice(kernel.own_map(), why_dense=reason) if reason else choice)
        return choices

    def plan(
        self,
        kernels: Sequence[Kernel],
        lossless: Sequence[ChannelMap],
        advance: Callable[[], None] = lambda: None,
        *,
        is_under_way: bool = False,
        positions: Mapping[Kernel, int | None] | None = None,
    ) -> Cuts:
        """The cuts that pay: against the lossless maps, or against the whole kernels if pruning `is_under_way`."""
        before = [kernel.own_map() for kernel in kernels] if is_under_way else lossless

        def weights(layers: Iterable[int]) -> int:
            return sum(lossless[layer].pair_count * kernels[layer].taps for layer in layers)

        def gains(layer: int, cut: Cut) -> bool:
            kernel, blocks = kernels[layer], cut.channel_map(merges=True)
            return pays(blocks, before[layer]) and pays_as_one_call(kernel, blocks, (positions or {}).get(kernel))

        cuts: Cuts = {}
        for pool in self._pools(kernels, range(len(kernels))):
            budget = self.density * sum(kernels[layer].dense_size for layer in pool)
            is_sparse_enough = weights(pool) <= round(budget)
            tiles = {}
            for layer in pool:
                if is_wide(kernels[layer]) and not is_sparse_enough:
                    tiles[layer] = self._tiles(kernels[layer], lossless[layer])
                advance()
            # A layer that would not gain stays whole, at the others' expense.
            while tiles:
                tried = _cut(kernels, tiles, budget)
                whole = [layer for layer in tiles if not gains(layer, tried[layer])]
                if not whole:
                    cuts |= tried
                    break
                budget -= weights(whole)
                tiles = {layer: own for layer, own in tiles.items() if layer not in whole}
        return cuts

    def recut(self, kernels: Sequence[Kernel], planned: Cuts, share: float) -> Cuts:
        """The same tiles on today's weights. A share of 0 keeps them all, and 1 as many as planned."""
        cuts: Cuts = {}
        for pool in self._pools(kernels, planned):
            first = sum(kernels[layer].dense_size / kernels[layer].groups for layer in pool)
            last = sum(planned[layer].tiles.sizes()[planned[layer].mask].sum() * kernels[layer].taps for layer in pool)
            cuts |= _cut(kernels, {layer: planned[layer].tiles for layer in pool}, first + (last - first) * share)
        return cuts

    def _pools(self, kernels: Sequence[Kernel], layers: Iterable[int]) -> list[list[int]]:
        """The layers that share a budget. One with groups would bring more than it has, and a narrow one take more."""
        together: list[int] = []
        alone: list[list[int]] = []
        for layer in layers:
            kernel = kernels[layer]
            has_room = is_wide(kernel) and self.block[0] <= PAYS * kernel.channels[0]
            if self._ranks_across_layers and kernel.groups == 1 and has_room:
                together.append(layer)
            else:
                alone.append([layer])
        return [together, *alone] if together else alone

    def _tiles(self, kernel: Kernel, lossless: ChannelMap) -> Tiles:
        neighbours, energy = Tiles.of_neighbours(kernel.channels, self.block), kernel.energy()
        if not self._regroups or kernel.groups > 1:
            return neighbours
        if lossless.density < 1 and (earlier := recover(held_pairs(lossless), self.block)):
            return earlier
        regrouped = regroup(energy, self.block, self.density)
        gain = kept_share(energy, regrouped, self.density)[0] - kept_share(energy, neighbours, self.density)[0]
        return regrouped if gain >= _LEAST_REGROUPING_GAIN else neighbours


def _cut(kernels: Sequence[Kernel], tiles: Mapping[int, Tiles], budget: float) -> Cuts:
    energies = [own.sums(kernels[layer].energy()) for layer, own in tiles.items()]
    masks = strongest(energies, [own.sizes() * kernels[layer].taps for layer, own in tiles.items()], budget)
    return {layer: Cut(own, mask) for (layer, own), mask in zip(tiles.items(), masks, strict=True)}
