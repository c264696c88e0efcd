"""The planner: channel maps and geometry in, the kernels' tables out. It needs NumPy alone.

>>> plan = Plan(ChannelMap.grouped(32, 32, groups=4), Window((3, 3), padding="same").on((14, 14)))
>>> len(plan.fprop_grid)
4
"""

from .channel_map import ChannelMap
from .geometry import Axis, Geometry, Window
from .packing import PackingError
from .plan import Plan, channel_bytes
from .quad_tables import QuadBlocks
from .routing import CudnnRule, Routing, route, route_bytes

__all__ = [
    "Axis",
    "ChannelMap",
    "CudnnRule",
    "Geometry",
    "PackingError",
    "Plan",
    "QuadBlocks",
    "Routing",
    "Window",
    "channel_bytes",
    "route",
    "route_bytes",
]
