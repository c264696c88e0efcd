"""What `debug=True` logs: the plan, and the kernel that the core chooses for each pass."""

import logging
import os

import tensorflow as tf

from ...core import H100, CorePlan, CudaDevice, UnavailableError, cuda_architectures, cuda_device
from ...core._c_api import PASSES
from ...lut import Plan


class DebugLog:
    def __init__(self, plan: Plan, algorithm: str) -> None:
        self._plan, self._algorithm = plan, algorithm
        self._explained: set[tuple[int, str]] = set()
        geometry = plan.geometry
        tables = ", ".join(f"{name} {len(table)}" for name, table in plan.tables.items())
        _log(
            f"{plan.channel_map}, filter {geometry.filter_size}, image {geometry.input_size} -> "
            f"{geometry.output_size}, {len(plan.channel_bytes) + len(plan.image_bytes)} bytes; rows: {tables}"
        )
        for line in plan.routing.summary():
            _log(f"on a GPU, {line}")

    def explain(self, images: tf.Tensor) -> None:
        """Logs the kernels, once for each batch size and dtype. An unknown batch size counts as 1."""
        batch, dtype = tf.compat.dimension_value(images.shape[0]) or 1, images.dtype.name
        if (batch, dtype) in self._explained:
            return
        self._explained.add((batch, dtype))
        threads = tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))
        core_plan = CorePlan(self._plan)
        for name in PASSES:
            kernel = core_plan.explain(
                name, batch=batch, dtype=dtype, channels_last=False, threads=threads, algorithm=self._algorithm
            )
            _log(f"batch {batch}, {dtype}: {kernel}")
        if not cuda_architectures():
            return
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        try:
            label, gpu = _gpu()
            label += ", without cuDNN" if self._plan.routing.calls else ""
            for name in PASSES:
                choice = core_plan.explain_cuda(
                    name, batch=batch, dtype=dtype, channels_last=False, allow_tf32=tf32, device=gpu
                )
                _log(f"batch {batch}, {dtype}, {label}: {choice}")
        except UnavailableError as problem:
            _log(f"batch {batch}, {dtype}, GPU: {problem}")


def _gpu() -> tuple[str, CudaDevice]:
    """TensorFlow's first GPU, or one to stand for it."""
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return "if there were an H100", H100
    return "GPU", cuda_device(int(gpus[0].name.rsplit(":", 1)[1]))


def _log(message: str) -> None:
    # Whoever passes debug=True expects to see it, whether or not they have set up logging.
    logger = logging.getLogger("blocksparse")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info(message)
