"""Rules for `tf.vectorized_map` and Jacobians: the mapped axis folds into the batch.

A filter that differs along that axis cannot fold, and neither can the filter gradient, which sums over the batch.
For those TensorFlow runs a loop, as it does for its own convolutions.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor  # there is no public way to register a rule

from .convolution import Convolution


@pfor.RegisterPFor("BlocksparseFprop")
def _vectorize_fprop(call: Any) -> Any:
    return _folded(call, Convolution.of(call.op).fprop)


@pfor.RegisterPFor("BlocksparseBprop")
def _vectorize_bprop(call: Any) -> Any:
    return _folded(call, Convolution.of(call.op).bprop)


def _folded(call: Any, run: Callable[..., tf.Tensor]) -> Any:
    # Where these find the wrong inputs mapped, they raise the error that makes TensorFlow fall back to its loop.
    shared = [call.unstacked_input(index) for index in range(1, call.num_inputs)]
    batches = call.stacked_input(0)
    shape = tf.shape(batches)
    images = tf.reshape(batches, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
    result = run(images, *shared, activation=tf.compat.as_str(call.get_attr("activation")))
    return pfor.wrap(tf.reshape(result, tf.concat([shape[:2], tf.shape(result)[1:]], 0)), True)
