"""Python's side of the prepared weights that src/tensorflow/prepared_store.h keeps."""

import ctypes
import gc
from typing import Any

from ..core._c_api import core
from .library import LIBRARY

_sweep = ctypes.CDLL(str(LIBRARY)).bs_tensorflow_sweep
_sweep.restype = None


def packing_calls() -> int:
    """How many passes in this process have had to pack, round or fold their weights. For tests."""
    return int(core().bs_unprepared_calls())


def live_count() -> int:
    """How many sets of prepared weights exist. For tests."""
    return int(core().bs_prepared_objects())


def _sweep_after_a_full_collection(phase: str, details: dict[str, Any]) -> None:
    """A model has cycles, so that is when its variables let go of the buffers that the store also holds."""
    if phase == "stop" and details["generation"] == 2:
        _sweep()


gc.callbacks.append(_sweep_after_a_full_collection)
