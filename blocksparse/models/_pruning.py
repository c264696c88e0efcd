"""Which blocks of which layers to keep: the rules that `sparsify` and the callback share."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..lut import ChannelMap
from ..lut.integers import integers
from ._regroup import kept_share, recover, regroup
from ._stock import StockConvolution
from ._tiles import Mask, Tiles, held_pairs, strongest

# A change pays if it leaves at most this share of a layer's cost.
_PAYS = 0.8
# The kernels take as long over a block with fewer outputs as over one with this many.
_LEAST_OUTPUTS = 4
# With fewer inputs, as in an RGB stem, the time goes into moving the images.
LEAST_INPUTS = 8
# Scattered channels rule out some kernels, so regrouping must keep this much more of a layer's energy.
_LEAST_REGROUPING_GAIN = 0.05


def cost(channel_map: ChannelMap) -> float:
    """An estimate of the time, as a share of the dense convolution's."""
    work = channel_map.input_counts @ np.maximum(channel_map.output_counts, _LEAST_OUTPUTS)
    return float(work / (channel_map.in_channels * max(channel_map.out_channels, _LEAST_OUTPUTS)))


def pays(new: ChannelMap, old: ChannelMap) -> bool:
    return cost(new) <= _PAYS * cost(old)


def own_map(convolution: StockConvolution) -> ChannelMap:
    return ChannelMap.grouped(*convolution.channels, convolution.groups)


def lossless_map(convolution: StockConvolution, block: Sequence[int]) -> ChannelMap:
    """The cheapest map that holds every weight but zeros."""
    own, used = own_map(convolution), convolution.nonzero_pairs()[None]
    if not 0 < used.sum() <= _PAYS * own.pair_count:
        return own
    best = min(ChannelMap.from_kernel(used, block), ChannelMap.from_kernel(used), key=cost)
    return best if pays(best, own) else own


class Cut(NamedTuple):
    tiles: Tiles
    mask: Mask

    def channel_map(self) -> ChannelMap:
        return self.tiles.channel_map(self.mask)

    def pairs(self) -> Mask:
        return self.tiles.pairs(self.mask)


class Pruning:
    def __init__(self, density: Any, block: Any, scope: Any, regroups: Any) -> None:
        if isinstance(density, bool) or not isinstance(density, Real) or not 0 < float(density) <= 1:
            raise ValueError(f"density must be a number above 0 and at most 1, got {density!r}")
        if scope not in ("layer", "model"):
            raise ValueError(f'scope must be "layer" or "model", got {scope!r}')
        self.density, self.block = float(density), integers("block", block, 2)
        self._ranks_across_layers, self._regroups = scope == "model", bool(regroups)

    def plan(
        self, lossless: dict[StockConvolution, ChannelMap], advance: Callable[[], None] = lambda: None
    ) -> dict[StockConvolution, Cut]:
        """The cuts that pay. Calls `advance` once for each layer."""
        cuts: dict[StockConvolution, Cut] = {}
        for pool in self._pools(list(lossless)):
            budget = self.density * sum(map(_dense_weights, pool))
            is_sparse_enough = _weights(pool, lossless) <= round(budget)
            tiles = {}
            for each in pool:
                if not is_sparse_enough:
                    tiles[each] = self._tiles(each, lossless[each])
                advance()
            # A layer that would not gain stays whole, at the others' expense.
            while tiles:
                tried = _cut(tiles, budget)
                whole = [each for each in tiles if not pays(tried[each].channel_map(), lossless[each])]
                if not whole:
                    cuts |= tried
                    break
                budget -= _weights(whole, lossless)
                tiles = {each: own for each, own in tiles.items() if each not in whole}
        return cuts

    def _pools(self, convolutions: list[StockConvolution]) -> list[list[StockConvolution]]:
        """The layers that share a budget. One with groups would bring more than it has, and a narrow one take more."""
        wide = [each for each in convolutions if self.block[0] <= _PAYS * each.channels[0]]
        together = [each for each in wide if self._ranks_across_layers and each.groups == 1]
        return [pool for pool in (together, *([each] for each in convolutions if each not in together)) if pool]

    def _tiles(self, convolution: StockConvolution, lossless: ChannelMap) -> Tiles:
        neighbours, energy = Tiles.of_neighbours(convolution.channels, self.block), convolution.energy()
        if not self._regroups or convolution.groups > 1:
            return neighbours
        if lossless.density < 1 and (earlier := recover(held_pairs(lossless), self.block)):
            return earlier
        regrouped = regroup(energy, self.block, self.density)
        gain = kept_share(energy, regrouped, self.density)[0] - kept_share(energy, neighbours, self.density)[0]
        return regrouped if gain >= _LEAST_REGROUPING_GAIN else neighbours

    def recut(self, planned: dict[StockConvolution, Cut], progress: float) -> dict[StockConvolution, Cut]:
        """The same tiles on today's weights. A progress of 0 keeps them all, and 1 as many as planned."""
        cuts: dict[StockConvolution, Cut] = {}
        for pool in self._pools(list(planned)):
            first = sum(_dense_weights(each) / each.groups for each in pool)
            last = sum(planned[each].tiles.sizes()[planned[each].mask].sum() * each.taps for each in pool)
            cuts |= _cut({each: planned[each].tiles for each in pool}, first + (last - first) * progress)
        return cuts


def _dense_weights(convolution: StockConvolution) -> int:
    return int(convolution.channels[0] * convolution.channels[1] * convolution.taps)


def _weights(convolutions: list[StockConvolution], maps: dict[StockConvolution, ChannelMap]) -> int:
    return sum(maps[each].pair_count * each.taps for each in convolutions)


def _cut(tiles: dict[StockConvolution, Tiles], budget: float) -> dict[StockConvolution, Cut]:
    energies = [own.sums(each.energy()) for each, own in tiles.items()]
    masks = strongest(energies, [own.sizes() * each.taps for each, own in tiles.items()], budget)
    return {each: Cut(own, mask) for (each, own), mask in zip(tiles.items(), masks, strict=True)}
