"""The layers on TensorFlow, whose graphs may leave sizes unknown until they run."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...core._epilogue import Epilogue
from ...lut import ChannelMap, Plan
from ...tensorflow import HOST, Convolution, as_images, batch_norm
from ...tensorflow import Epilogue as OpEpilogue
from ...tensorflow.library import glue, has_a_gpu, has_an_unused_gpu
from . import _tensorflow_traces
from ._common import Function, LayerOp, Shape


class Op(LayerOp):
    def start(self) -> None:
        super().start()
        self.any_size = Convolution(**self.spec.attributes())

    def move(self, kernel_map: ChannelMap, kernel: Any) -> None:
        _tensorflow_traces.stop(self, kernel.value, self._slot.token if self._slot else None)
        super().move(kernel_map, kernel)

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Shape, prepare: bool) -> Any:
        # To an eager call every size is a run-time size: TensorFlow never frees an eager kernel, so tables for each
        # size would cost a kernel each, where the core's derived plans are bounded.
        convolution = self.any_size
        if tf.is_symbolic_tensor(images) and self.follows_moves:
            convolution = replace(convolution, channel_tables=self.token(glue), route_tables=b"")
        elif tf.is_symbolic_tensor(images):
            if tf.is_symbolic_tensor(kernel) and kernel.op.type != "Const":  # a constant stays with its own blocks
                _tensorflow_traces.note(self, images.graph)
            if None not in size:
                plan = Plan(self.kernel_map, self.window.on(size), self.cudnn_rule)
                convolution = Convolution.for_plan(plan, convolution.data_format, **self.options)
        image_size = self._filled(size, images) if self.is_transposed else None
        return convolution.fused(images, kernel, OpEpilogue(**vars(epilogue)), image_size, prepare)

    def _filled(self, size: Shape, images: tf.Tensor) -> tf.Tensor:
        """The output's size as a tensor. Its known axes stay constants, which shape inference can read."""
        shape = tf.shape(images, tf.int64) if None in size else None
        with tf.device(HOST):
            if shape is None:
                return tf.constant(size, tf.int64)
            given = tf.unstack(shape)[1 if self.channels_last else 2 :]
            return tf.stack(
                [known or self.window.transposed_length(axis, given[axis]) for axis, known in enumerate(size)]
            )

    @staticmethod
    def gradients(function: Any, arrays: Any) -> Any:
        tensors = list(map(tf.convert_to_tensor, arrays))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors)
            result = function(tensors)
        return [np.asarray(own) for own in tape.gradient(result, tensors, unconnected_gradients="zero")]

    @staticmethod
    def compiled(function: Function) -> Function:
        traced: Function = tf.function(function)
        return traced

    @staticmethod
    def supports_jit() -> bool:
        return not has_an_unused_gpu()  # or `fit` would compile the whole step for that GPU

    @staticmethod
    def read(weight: Any) -> Any:
        return tf.convert_to_tensor(weight)  # Keras would hand back the variable

    @staticmethod
    def as_images(name: str, value: Any, rank: int) -> Any:
        tensor = as_images(name, value)
        return tf.ensure_shape(tensor, [None] * rank) if tensor.shape.rank is None else tensor

    @staticmethod
    def in_own_memory(value: Any) -> Any:
        return tf.raw_ops.DeepCopy(x=value)  # TensorFlow borrows an array's memory if it happens to be aligned

    @staticmethod
    def can_normalise(images: Any, epsilon: float) -> bool:
        # Keras spells it out in a dozen ops, which take longer than the convolution. cuDNN has a least epsilon.
        suits_cudnn = images.shape.rank == 4 and epsilon >= 1.001e-5
        return bool(images.dtype == tf.float32 and epsilon >= 0 and (suits_cudnn or not has_a_gpu()))

    @staticmethod
    def normalise(sums: Any, epilogue: Epilogue) -> tuple[Any, Any, Any]:
        own = OpEpilogue(**vars(epilogue))
        if not has_a_gpu():
            return batch_norm.train(sums, own)
        outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
            x=sums, scale=own.vectors["gamma"], offset=own.vectors["beta"], mean=[], variance=[], epsilon=own.epsilon
        )
        count = tf.cast(tf.reduce_prod(tf.shape(sums, tf.int64)[:-1]), tf.float32)
        return own.activate(tf.add_n([outputs, *own.residuals])), mean, unbiased * ((count - 1) / count)

    @staticmethod
    def add_alike(first: Any, second: Any) -> Any:
        return tf.add_n([first, second])

    @staticmethod
    def left_as_python(function: Function) -> Function:
        plain: Function = tf.autograph.experimental.do_not_convert(function)
        return plain

    @staticmethod
    def as_one_call(function: Function) -> Function:
        traced: Function = tf.function(function, autograph=False)
        return traced
