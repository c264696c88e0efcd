"""Rules for `tf.vectorized_map` and Jacobians: the mapped axis folds into the batch.

Weights that differ along that axis cannot fold, and neither can the filter gradient, which sums over the batch.
For those TensorFlow runs a loop, as it does for its own convolutions.
"""

from typing import Any

import tensorflow as tf

from ._private import pfor
from .convolution import OPS_WITH_A_FILTER, Convolution
from .epilogue import Epilogue


def _vectorize(call: Any) -> Any:
    is_transposed, is_fused = OPS_WITH_A_FILTER[call.op_type]
    images = [0, 2 + is_transposed] if is_fused and call.get_attr("residual_count") else [0]
    # Where these are mapped, this raises the error that makes TensorFlow fall back to its loop.
    tensors = {index: call.unstacked_input(index) for index in range(call.num_inputs) if index not in images}
    call.stack_inputs(images)
    tensors |= {index: _folded(call.stacked_input(index)) for index in images}

    source, kernel, *rest = (tensors[index] for index in range(call.num_inputs))
    image_size = rest.pop(0) if is_transposed else None
    epilogue, prepare = Epilogue.of(call.op, rest, is_fused), is_fused and call.get_attr("prepare")
    result = Convolution.of(call.op).fused(source, kernel, epilogue, image_size, prepare)
    shape = tf.concat([tf.shape(call.stacked_input(0))[:2], tf.shape(result)[1:]], 0)
    return pfor.wrap(tf.reshape(result, shape), True)


def _folded(batches: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(batches)
    return tf.reshape(batches, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))


for _name in OPS_WITH_A_FILTER:
    pfor.RegisterPFor(_name)(_vectorize)
