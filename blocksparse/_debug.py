"""What `debug=True` logs: the plan, and the kernel that the core chooses for each pass."""

import logging
import os

import tensorflow as tf

from .core import CorePlan
from .lut import Plan


class DebugLog:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._explained: set[tuple[int, str]] = set()
        geometry = plan.geometry
        tables = ", ".join(f"{name} {len(table)}" for name, table in plan.tables.items())
        _log(
            f"{plan.channel_map}, filter {geometry.filter_size}, image {geometry.input_size} -> "
            f"{geometry.output_size}, {len(plan.channel_bytes) + len(plan.image_bytes)} bytes; rows: {tables}"
        )

    def explain(self, images: tf.Tensor) -> None:
        """Logs the kernels, once for each batch size and dtype. An unknown batch size counts as 1."""
        batch, dtype = images.shape[0] or 1, images.dtype.name
        if (batch, dtype) in self._explained:
            return
        self._explained.add((batch, dtype))
        threads = tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))
        core_plan = CorePlan(self._plan)
        for name in ("fprop", "bprop", "updat"):
            kernel = core_plan.explain(name, batch=batch, dtype=dtype, channels_last=False, threads=threads)
            _log(f"batch {batch}, {dtype}: {kernel}")


def _log(message: str) -> None:
    # Whoever passes debug=True expects to see it, whether or not they have set up logging.
    logger = logging.getLogger("blocksparse")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info(message)
