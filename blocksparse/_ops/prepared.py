"""Python's side of the prepared weights that src/tensorflow/prepared_store.h keeps."""

import ctypes
import gc

from ..core._c_api import core
from .library import glue


def packing_calls() -> int:
    """How many passes in this process have had to pack, round or fold their weights. For tests."""
    return int(core().bs_unprepared_calls())


def live_count() -> int:
    """How many sets of prepared weights exist. For tests."""
    return int(core().bs_prepared_objects())


# A model has cycles, so a collection is when its variables let go of the buffers that the store also holds. A callback
# in Python would swallow a Ctrl-C that came during the collection.
glue.bs_tensorflow_sweep.argtypes, glue.bs_tensorflow_sweep.restype = (ctypes.py_object, ctypes.py_object), None
gc.callbacks.append(glue.bs_tensorflow_sweep)
