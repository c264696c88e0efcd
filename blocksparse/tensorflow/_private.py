"""All that we need of TensorFlow and that it has no public way to do. The ops are built for one of its releases."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import record
from tensorflow.python.ops.parallel_for import pfor

__all__ = ["is_watched", "on_each_export", "pfor"]


def is_watched(values: Sequence[Any]) -> bool:
    """Whether a gradient tape records any of them."""
    return bool(record.should_record_backprop([value for value in values if isinstance(value, tf.Tensor)]))


def on_each_export(report: Callable[[Any], None]) -> None:
    """Shows `report` each capsule that `to_dlpack` or `__dlpack__` makes."""
    export = pywrap_tfe.TFE_ToDlpackCapsule

    def export_and_report(tensor: Any) -> Any:
        report(capsule := export(tensor))
        return capsule

    pywrap_tfe.TFE_ToDlpackCapsule = export_and_report
