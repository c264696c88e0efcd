"""Python's side of the prepared weights that src/tensorflow/prepared_store.h keeps."""

import ctypes
import gc
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe  # there is no public way to hear of an export

from ..core._c_api import core
from ..core._dlpack import memory_of
from .library import glue, raw_ops


@cache
def eager_input_holders() -> int:
    """The references to an input's buffer that an eager call makes, which depend on TensorFlow's release."""
    with tf.device("/device:CPU:0"):
        return int(raw_ops.blocksparse_count_holders(tf.range(1024.0)))


def packing_calls() -> int:
    """How many passes in this process have had to pack, round or fold their weights. For tests."""
    return int(core().bs_unprepared_calls())


def hashing_calls() -> int:
    """How many calls outside XLA have had to hash their filter. For tests."""
    glue.bs_tensorflow_hashes.restype = ctypes.c_int64
    return int(glue.bs_tensorflow_hashes())


def live_count() -> int:
    """How many sets of prepared weights exist. For tests."""
    return int(core().bs_prepared_objects())


# A model has cycles, so a collection is when its variables let go of the buffers that the store also holds. A callback
# in Python would swallow a Ctrl-C that came during the collection.
glue.bs_tensorflow_sweep.argtypes, glue.bs_tensorflow_sweep.restype = (ctypes.py_object, ctypes.py_object), None
gc.callbacks.append(glue.bs_tensorflow_sweep)

glue.bs_tensorflow_expose.argtypes, glue.bs_tensorflow_expose.restype = (ctypes.c_void_p, ctypes.c_size_t), None
_export = pywrap_tfe.TFE_ToDlpackCapsule


def _export_and_report(tensor: Any) -> Any:
    """Behind both `to_dlpack` and `__dlpack__`. A view may write and end before the store can count its reference."""
    capsule = _export(tensor)
    glue.bs_tensorflow_expose(*memory_of(capsule))
    return capsule


pywrap_tfe.TFE_ToDlpackCapsule = _export_and_report
