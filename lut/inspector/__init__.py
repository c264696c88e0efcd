"""See, verify and run a plan: what `blocksparse-lut` does, for Python and notebooks. See docs/reference/inspector.md.

>>> from blocksparse.lut import ChannelMap, Plan, Window
>>> plan = Plan(ChannelMap.banded(8, 8, block=4), Window((3, 3), padding="same").on((12, 20)))
>>> summary(plan)["weights"], check(plan)
(432, [])
"""

from .bsr import block_row
from .plots import plot
from .replay import Fault, check
from .running import run
from .sources import Source, load
from .summaries import summary
from .tables import table, work_item

__all__ = ["Fault", "Source", "block_row", "check", "load", "plot", "run", "summary", "table", "work_item"]
