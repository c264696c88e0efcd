"""Which blocks go to cuDNN on a GPU, and the tables that say so."""

import reprlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .channel_map import ChannelMap
from .channel_tables import channel_tables
from .integers import Ints, integer, offsets
from .layouts import LAYOUTS
from .packing import serialize


@dataclass(frozen=True)
class CudnnRule:
    """The thresholds of `route`. The defaults are estimates, not measurements (docs/internals/cudnn.md).

    Args:
        min_channels: The least inputs, and the least outputs, of blocks that cuDNN can run in place.
        min_copied_channels: The same for blocks whose channels must be gathered or whose results must be added.
        min_weights: The least weights, taps included, of a block.

    >>> CudnnRule(min_channels=64)
    CudnnRule(min_channels=64, min_copied_channels=256, min_weights=131072)
    """

    min_channels: int = 128
    min_copied_channels: int = 256
    min_weights: int = 2**17

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, integer(name, value, 1, 2**63 - 1))


def read_rule(cudnn_rule: Any) -> CudnnRule:
    if not isinstance(cudnn_rule, CudnnRule | None):
        raise ValueError(f"cudnn_rule must be a blocksparse.CudnnRule or None, got {reprlib.repr(cudnn_rule)}")
    return cudnn_rule or CudnnRule()


_LIGHT, _NARROW, _NARROW_FOR_COPIES, _COPIED, _IN_PLACE = range(5)
_REASONS = (
    "own kernels: fewer than {min_weights} weights",
    "own kernels: fewer than {min_channels} inputs or outputs",
    "own kernels: cuDNN would need copies, which fewer than {min_copied_channels} inputs or outputs do not repay",
    "cuDNN, on copies of its channels",
    "cuDNN, in place",
)
_LISTED_BLOCKS = 8


class Routing(NamedTuple):
    """`calls` lists the blocks of each call of cuDNN. The blocks of one call have one size, and are its groups."""

    calls: tuple[tuple[int, ...], ...]
    verdicts: Ints
    rule: CudnnRule

    def reason(self, block: int) -> str:
        """Where a block goes, and why."""
        return _REASONS[int(self.verdicts[block])].format(**vars(self.rule))

    def summary(self) -> list[str]:
        """A line for each reason, with the first few of its blocks."""
        lines = []
        for verdict in np.unique(self.verdicts)[::-1]:
            blocks = np.flatnonzero(self.verdicts == verdict)
            listed = ", ".join(map(str, blocks[:_LISTED_BLOCKS])) + ", ..." * (len(blocks) > _LISTED_BLOCKS)
            lines.append(f"{len(blocks)} of {len(self.verdicts)} blocks ({listed}): {self.reason(int(blocks[0]))}")
        return lines


def route(channel_map: ChannelMap, taps: int, rule: CudnnRule | None = None) -> Routing:
    """Sends a block to cuDNN if it has `min_weights` weights, and enough channels on its narrower side.

    Enough is `min_channels` where the map is a plain grouped convolution, which cuDNN runs in place. Any other block
    needs `min_copied_channels`. Blocks of one size go in one grouped call, wherever their channels lie.

    >>> routing = route(ChannelMap([(range(512), range(256)), ([0, 1], [256])]), taps=9)
    >>> routing.calls, routing.reason(1)
    (((0,),), 'own kernels: fewer than 131072 weights')
    """
    rule = read_rule(rule)
    inputs, outputs = channel_map.input_counts, channel_map.output_counts
    narrower, is_light = np.minimum(inputs, outputs), inputs * outputs < -(-rule.min_weights // integer("taps", taps))
    if _is_plainly_grouped(channel_map):
        verdicts = np.select([is_light, narrower < rule.min_channels], [_LIGHT, _NARROW], _IN_PLACE)
    else:
        verdicts = np.select([is_light, narrower < rule.min_copied_channels], [_LIGHT, _NARROW_FOR_COPIES], _COPIED)
    by_size: dict[tuple[int, int], list[int]] = {}
    for block in np.flatnonzero(verdicts >= _COPIED).tolist():
        by_size.setdefault((inputs[block], outputs[block]), []).append(block)
    return Routing(tuple(map(tuple, by_size.values())), verdicts, rule)


def _is_plainly_grouped(channel_map: ChannelMap) -> bool:
    return all(
        np.ptp(side.counts) == 0 and len(side.channels) == side.size and (side.channels == np.arange(side.size)).all()
        for side in (channel_map._inputs, channel_map._outputs)
    )


def route_bytes(channel_map: ChannelMap, routing: Routing) -> bytes:
    """The calls of cuDNN, and the channel tables of the blocks that are left to our kernels. Empty without calls."""
    if not routing.calls:
        return b""
    counts = [len(call) for call in routing.calls]
    tables = {
        "cudnn_calls": LAYOUTS["cudnn_calls"].pack(first_block=offsets(counts)[:-1], block_count=counts),
        "cudnn_blocks": LAYOUTS["cudnn_blocks"].pack(block=np.concatenate(routing.calls)),
    }
    rest = [channel_map.blocks[block] for block in np.flatnonzero(routing.verdicts < _COPIED)]
    if rest:
        tables |= channel_tables(ChannelMap(rest, channel_map.in_channels, channel_map.out_channels))
    return serialize(tables, LAYOUTS)
