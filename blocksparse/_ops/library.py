"""Loads the compiled ops, once it is clear that they fit the installed TensorFlow."""

import shlex
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from .. import _c_api
from .._cuda import cuda_architectures

_PACKAGE = Path(__file__).parent.parent


def load(folder: Path) -> Any:
    library, record = folder / "libblocksparse_tensorflow.so", folder / "tensorflow_version.txt"
    if not (library.exists() and record.exists()):
        raise ImportError(f"blocksparse's TensorFlow ops are not built in {folder}. Build them:\n  {_build_command()}")
    built, installed = record.read_text().strip(), tf.__version__
    if _minor(built) != _minor(installed):
        raise ImportError(
            f"blocksparse was built for TensorFlow {built}, but {installed} is installed. Rebuild it:\n"
            f"  {_build_command()}\n"
            f"or install the TensorFlow that it was built for:\n  {_pip_install(f'tensorflow=={_minor(built)}.*')}"
        )
    try:
        return tf.load_op_library(str(library))
    except tf.errors.NotFoundError as problem:
        raise ImportError(
            f"blocksparse's ops do not load in TensorFlow {installed}: {problem.message}. Rebuild them:\n"
            f"  {_build_command()}"
        ) from problem


def has_an_unused_gpu() -> bool:
    """Whether TensorFlow has a GPU, and this build no code for it."""
    return not cuda_architectures() and bool(tf.config.get_visible_devices("GPU"))


@cache
def warn_of_an_unused_gpu() -> None:
    """Called when an op is first used, since at import the user may still want to hide the GPUs, or to fork."""
    if has_an_unused_gpu():
        warnings.warn(
            "TensorFlow has a GPU, but blocksparse was built without CUDA, so its layers run on the CPU. Put nvcc 12 "
            f"or 13 on PATH and rebuild it:\n  {_build_command()}",
            RuntimeWarning,
            stacklevel=2,
        )


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _build_command() -> str:
    if (_PACKAGE.parent / "src" / "Makefile").exists():
        return shlex.join(["make", "-C", str(_PACKAGE.parent), "-f", "src/Makefile", f"PYTHON={sys.executable}"])
    # An isolated build would take the newest TensorFlow, and pip's cache would hand back the wheel that is here.
    options = "--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation"
    return f"{_pip_install(*options, '.')}  # in blocksparse's source folder"


def _pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


raw_ops = load(_c_api.CORE_LIBRARY.parent)
