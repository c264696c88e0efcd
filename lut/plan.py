"""A channel map and a geometry as the tables that the kernels follow."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

from .channel_map import ChannelMap
from .channel_tables import channel_tables, norm_lut
from .geometry import Geometry
from .image_tables import image_tables
from .layouts import LAYOUTS
from .limits import MAX_WEIGHTS
from .packing import Words, serialize
from .routing import CudnnRule, route, route_bytes

_channel_parts: WeakKeyDictionary[ChannelMap, tuple[dict[str, Words], bytes]] = WeakKeyDictionary()


def _channel_part(channel_map: ChannelMap) -> tuple[dict[str, Words], bytes]:
    part = _channel_parts.get(channel_map)
    if part is None:
        tables = channel_tables(channel_map)
        part = _channel_parts[channel_map] = tables, serialize(tables, LAYOUTS)
    return part


def channel_bytes(channel_map: ChannelMap) -> bytes:
    """The tables that do not depend on the geometry, as the core takes them."""
    return _channel_part(channel_map)[1]


class Plan:
    """The tables of one convolution, each an attribute and an entry of `tables`. See docs/internals/plan.md.

    `routing` says which blocks go to cuDNN on a GPU, and why.

    >>> from blocksparse.lut import Window
    >>> plan = Plan([([0, 1], [0]), ([1, 2], [1])], Window(3, padding="same").on(10))
    >>> plan.ck_lut.ravel().tolist()
    [0, 1, 0, 1, 2, 1]
    """

    def __init__(self, channel_map: Any, geometry: Geometry, cudnn_rule: CudnnRule | None = None) -> None:
        self.channel_map = ChannelMap.of(channel_map)
        self.geometry = geometry
        self.weight_count = self.channel_map.pair_count * geometry.taps
        if self.weight_count > MAX_WEIGHTS:
            raise ValueError(
                f"the map's {self.channel_map.pair_count} pairs with filter_size {geometry.filter_size} make "
                f"{self.weight_count} weights, and the limit is {MAX_WEIGHTS}"
            )
        self._channel_tables, self.channel_bytes = _channel_part(self.channel_map)
        self._image_tables = image_tables(geometry)
        self.image_bytes = serialize(self._image_tables, LAYOUTS)
        self.routing = route(self.channel_map, geometry.taps, cudnn_rule)
        self.route_bytes = route_bytes(self.channel_map, self.routing)

    @cached_property
    def _norm_lut(self) -> Words:
        return norm_lut(self.channel_map)

    @property
    def tables(self) -> Mapping[str, Words]:
        return MappingProxyType({**self._channel_tables, **self._image_tables, "norm_lut": self._norm_lut})

    def __getattr__(self, name: str) -> Words:
        if name not in LAYOUTS or name not in self.tables:
            raise AttributeError(f"a Plan has no attribute or table {name!r}")
        return self.tables[name]
