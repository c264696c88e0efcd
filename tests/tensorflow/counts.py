"""What the core and the ops count of their work on weights."""

import ctypes

from blocksparse.core._c_api import core
from blocksparse.tensorflow.library import glue


def packing_calls():
    """How many passes in this process have had to pack, round or fold their weights."""
    return core().bs_unprepared_calls()


def hashing_calls():
    """How many calls outside XLA have had to hash their filter."""
    glue.bs_tensorflow_hashes.restype = ctypes.c_int64
    return glue.bs_tensorflow_hashes()


def live_count():
    """How many sets of prepared weights exist."""
    return core().bs_prepared_objects()
