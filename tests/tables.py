"""Plans whose tables a test has altered."""

import copy

from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.packing import deserialize, serialize

# A plan may lack these, and only the tensor-core kernels have them validated.
BSR_TABLES = [name for name in LAYOUTS if "bsr" in name or "sorted" in name]
SENT_TABLES = [
    name for name in LAYOUTS if name not in ("norm_lut", *BSR_TABLES) and not name.startswith(("cudnn", "quad"))
]


def with_tables(plan, **changed):
    """A copy of the plan with some tables replaced, or left out where they are None."""
    tables = {name: table for name, table in {**plan.tables, **changed}.items() if table is not None}
    altered = copy.copy(plan)
    altered.channel_bytes = serialize({n: t for n, t in tables.items() if LAYOUTS[n].number < 30}, LAYOUTS)
    altered.image_bytes = serialize({n: t for n, t in tables.items() if LAYOUTS[n].number >= 100}, LAYOUTS)
    return altered


def without_checksum(part):
    """As release 0.1.0 wrote them, so that a test's damage reaches the checks behind the checksum."""
    return part and part[:12] + (999).to_bytes(4, "little") + part[16:]  # a number that no reader knows


def as_released(plan):
    """A copy without the tables that release 0.1.0 lacked."""
    tables, released = deserialize(plan.channel_bytes, LAYOUTS), copy.copy(plan)
    released.channel_bytes = serialize({n: t for n, t in tables.items() if n not in BSR_TABLES}, LAYOUTS)
    return released


def accepted_mutants(make, plan, rng, attempts, names=SENT_TABLES):
    """Swaps or nudges words of the tables, and yields `make` of each plan that the core does not refuse."""
    for _ in range(attempts):
        name = rng.choice([name for name in names if name != "sizes" and not name.endswith("axes")])
        table = plan.tables[name].copy()
        a, b = rng.integers(table.size, size=2)
        if rng.integers(2):
            table.flat[a] = (int(table.flat[a]) + rng.integers(-2, 3)) % 2**32
        else:
            table.flat[[a, b]] = table.flat[[b, a]]
        try:
            mutant = make(with_tables(plan, **{name: table}))
        except ValueError:
            continue
        yield mutant
