"""Loads the compiled ops, once it is clear that they fit the installed TensorFlow."""

import ctypes
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..core import _c_api, cuda_architectures
from ..core._remedies import rebuild_command, tensorflow_command

LIBRARY = _c_api.CORE_LIBRARY.with_name("libblocksparse_tensorflow.so")


def load(folder: Path) -> Any:
    library, record = folder / LIBRARY.name, folder / "tensorflow_version.txt"
    if not (library.exists() and record.exists()):
        raise ImportError(f"blocksparse's TensorFlow ops are not built in {folder}. Build them:\n  {rebuild_command()}")
    built, installed = record.read_text().strip(), tf.__version__
    if _minor(built) != _minor(installed):
        raise ImportError(
            f"blocksparse was built for TensorFlow {built}, but {installed} is installed. Rebuild it:\n"
            f"  {rebuild_command()}\n"
            f"or install the TensorFlow that it was built for:\n  {tensorflow_command(_minor(built))}"
        )
    try:
        return tf.load_op_library(str(library))
    except tf.errors.NotFoundError as problem:
        raise ImportError(
            f"blocksparse's ops do not load in TensorFlow {installed}: {problem.message}. Rebuild them:\n"
            f"  {rebuild_command()}"
        ) from problem


def has_a_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def has_an_unused_gpu() -> bool:
    """Whether TensorFlow has a GPU, and this build no code for it."""
    return not cuda_architectures() and has_a_gpu()


@cache
def warn_of_an_unused_gpu() -> None:
    """Called when an op is first used, since at import the user may still want to hide the GPUs, or to fork."""
    if has_an_unused_gpu():
        warnings.warn(
            "TensorFlow has a GPU, but blocksparse was built without CUDA, so its layers run on the CPU. Put nvcc 12 "
            f"or 13 on PATH and rebuild it:\n  {rebuild_command()}",
            RuntimeWarning,
            stacklevel=2,
        )


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


raw_ops = load(LIBRARY.parent)
glue = ctypes.CDLL(str(LIBRARY))  # its functions that are no ops
