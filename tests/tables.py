"""Plans whose tables a test has altered."""

import copy

from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.packing import serialize


def with_tables(plan, **changed):
    """A copy of the plan with some tables replaced, or left out where they are None."""
    tables = {name: table for name, table in {**plan.tables, **changed}.items() if table is not None}
    altered = copy.copy(plan)
    altered.channel_bytes = serialize({n: t for n, t in tables.items() if LAYOUTS[n].number < 30}, LAYOUTS)
    altered.image_bytes = serialize({n: t for n, t in tables.items() if LAYOUTS[n].number >= 100}, LAYOUTS)
    return altered
