"""How Keras layers are called, so that ours and the peers are timed alike."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .problem import Array, Call, Problem


def configure(threads: int) -> dict[str, str]:
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return {"tensorflow": tf.__version__, "keras": keras.__version__}


def layer_arguments(problem: Problem) -> dict[str, Any]:
    return {
        "kernel_size": problem.layer.filter_size,
        "strides": problem.layer.stride,
        "dilation_rate": problem.layer.dilation,
        "padding": "same",
        "data_format": "channels_first" if problem.channels_first else "channels_last",
        "use_bias": False,
        "dtype": "float32" if problem.dtype == "float32" else f"mixed_{problem.dtype}",
    }


def image_shape(problem: Problem, size: tuple[int, ...], channels: int) -> tuple[int, ...]:
    return (problem.batch, channels, *size) if problem.channels_first else (problem.batch, *size, channels)


def calls(
    problem: Problem,
    apply: Callable[[Any], Any],
    kernels: Sequence[Any],
    densify: Callable[[list[Array]], Array],
    xla: bool = False,
) -> dict[str, Call]:
    """Both passes of `apply`, in `tf.function`. `densify` turns the gradients of `kernels` into one dense gradient."""
    axis = 1 if problem.channels_first else -1
    x, dy = (tf.cast(np.moveaxis(array, -1, axis), problem.dtype) for array in (problem.x, problem.dy))

    @tf.function(autograph=False, jit_compile=xla or None)
    def forward(x: Any) -> list[Any]:
        return [apply(x)]

    @tf.function(autograph=False, jit_compile=xla or None)
    def step(x: Any, dy: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = apply(x)
        # The gradients do not depend on y, so the forward pass would be pruned if y were not returned.
        return [y, *tape.gradient(y, [x, *kernels], output_gradients=dy)]

    def read(results: list[Any]) -> list[Array]:
        arrays = [result.numpy().astype(np.float32, copy=False) for result in results]
        images = [np.moveaxis(array, axis, -1) for array in arrays[:2]]
        return images if len(arrays) == 1 else [*images, problem.inside_blocks(densify(arrays[2:]))]

    return {"forward": Call(lambda: forward(x), read), "step": Call(lambda: step(x, dy), read)}
