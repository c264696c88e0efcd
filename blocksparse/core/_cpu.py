"""What the core knows of the CPU."""

import numpy as np
from numpy.typing import NDArray

from . import _c_api
from ._c_api import core


def available_isas() -> list[str]:
    """The instruction sets that this processor runs, best first.

    >>> available_isas()[-1]
    'baseline'
    """
    return str(core().bs_cpu_available_isas().decode()).split()


def current_isa() -> str:
    """The instruction set in use.

    >>> current_isa() in available_isas()
    True
    """
    return _c_api.read_text(core().bs_cpu_isa)


def force_isa(name: str | None) -> None:
    """Holds the whole process to one instruction set.

    >>> force_isa("baseline")
    >>> force_isa(None)  # back to the default
    """
    core().bs_cpu_force_isa(None if name is None else name.encode())


def force_cpu_algorithm(name: str | None) -> None:
    """Holds the whole process to one algorithm on the CPU, wherever that one can run; None restores the default.

    The default is the fastest of "direct-packed", "indirect", "winograd-1d" and "winograd-2d". "direct" is the same
    without the last two, which mix the rounding errors of neighbouring positions (docs/reference/numerics.md).

    >>> force_cpu_algorithm("direct")
    >>> force_cpu_algorithm(None)
    """
    core().bs_cpu_force_algorithm(None if name is None else name.encode())


def scratch(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)
