"""Python's side of the prepared weights that src/tensorflow/prepared_store.h keeps."""

import ctypes
import gc
from functools import cache

import tensorflow as tf

from ..core._dlpack import memory_of
from ._private import on_each_export
from .library import glue, raw_ops


@cache
def eager_input_holders() -> int:
    """The references to an input's buffer that an eager call makes, which depend on TensorFlow's release."""
    with tf.device("/device:CPU:0"):
        return int(raw_ops.blocksparse_count_holders(tf.range(1024.0)))


# A model has cycles, so a collection is when its variables let go of the buffers that the store also holds. A callback
# in Python would swallow a Ctrl-C that came during the collection.
glue.bs_tensorflow_sweep.argtypes, glue.bs_tensorflow_sweep.restype = (ctypes.py_object, ctypes.py_object), None
gc.callbacks.append(glue.bs_tensorflow_sweep)

glue.bs_tensorflow_expose.argtypes, glue.bs_tensorflow_expose.restype = (ctypes.c_void_p, ctypes.c_size_t), None
# A view may write and end before the store can count its reference.
on_each_export(lambda capsule: glue.bs_tensorflow_expose(*memory_of(capsule)))
