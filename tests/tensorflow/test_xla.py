"""The ops under `jit_compile=True`, against the plain ops."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, layers
from blocksparse.lut import Plan, Window
from blocksparse.tensorflow import Convolution, Epilogue
from tests.tensorflow.oracle import BAD_INPUT, RAGGED, assert_all_close, normal
from tests.tensorflow.test_loading import run_python

WINDOW = Window(3, 2, padding="same")
ANY_SIZE = Convolution.for_any_size(RAGGED, WINDOW, "channels_last")
PLANNED = Convolution.for_plan(Plan(RAGGED, WINDOW.on(9)), "channels_last")
WEIGHTS = RAGGED.pair_count * 3


def compiled(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def eighths(*shape, dtype="float32"):
    """Their sums are exact in float32, whatever the order."""
    return tf.cast(np.round(normal(*shape) * 8) / 8, dtype)


def with_gradients(function):
    def step(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            result = function(*tensors)
        return [result, *tape.gradient(result, tensors)]

    return step


def assert_same_when_compiled(function, *tensors, **options):
    got, want = compiled(function, **options)(*tensors), function(*tensors)
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in want]
    assert_all_close(got, want)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("data_format", "shape", "known"),
    [
        ("channels_last", (2, 9, 7, 6), True),
        ("channels_last", (3, 9, 6), False),
        ("channels_first", (2, 6, 9), True),
        ("channels_first", (2, 6, 4, 5, 3), False),
        ("channels_last", (0, 9, 7, 6), True),
    ],
)
def test_a_layer_with_bias_and_relu_and_its_gradients(data_format, shape, known, dtype):
    layer = layers.BlocksparseConv(RAGGED, 3, 2, "same", data_format)
    layer.build(shape)
    tensors = [eighths(*own, dtype=dtype) for own in (shape, layer.kernel.shape, [6])]
    seen = [size if known or size == 6 else None for size in shape]
    specs = [tf.TensorSpec(own, dtype) for own in (seen, *(tensor.shape for tensor in tensors[1:]))]
    step = with_gradients(lambda x, w, b: layer._convolve(x, w, Epilogue({"bias": b}, activation="relu")))
    assert_same_when_compiled(step, *tensors, input_signature=specs)


def test_the_other_two_ops_and_their_gradients():
    gradient, kernel = eighths(2, 5, 6), eighths(WEIGHTS)
    transposed = with_gradients(lambda source, kernel, bias: PLANNED.bprop(source, kernel, [9], bias, "relu"))
    assert_same_when_compiled(transposed, gradient, kernel, eighths(6))
    assert_same_when_compiled(with_gradients(PLANNED.updat), eighths(2, 9, 6), gradient)


def test_an_image_size_may_be_an_argument():
    gradient, kernel = eighths(2, 5, 6), eighths(WEIGHTS)
    function = compiled(ANY_SIZE.bprop)
    for size in (tf.constant([9], tf.int64), tf.constant([10], tf.int64)):
        assert_all_close([function(gradient, kernel, size)], [ANY_SIZE.bprop(gradient, kernel, size)])


def test_an_op_object_between_transposes_under_an_outer_tape():
    op = BlocksparseConv(RAGGED, (3, 3), (5, 5))

    def apply(kernel, images):
        return tf.transpose(op(kernel, tf.transpose(images, [0, 3, 2, 1])), [0, 2, 3, 1])

    tensors = eighths(op.sizeF), eighths(2, 5, 5, 6)
    assert_all_close(with_gradients(compiled(apply))(*tensors), with_gradients(apply)(*tensors))


def test_each_pass_is_one_custom_call_and_equal_ones_merge():
    step = compiled(with_gradients(lambda *tensors: PLANNED.fprop(*tensors) + PLANNED.fprop(*tensors)))
    program = step.experimental_get_compiler_ir(eighths(2, 9, 6), eighths(WEIGHTS))("optimized_hlo")
    assert program.count('custom_call_target="blocksparse_convolution"') == 3


def test_threads_share_an_executable():
    kernel, function = eighths(WEIGHTS), compiled(ANY_SIZE.fprop)
    batches = [eighths(8, 4000, 6) + index for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda images: function(images, kernel), batches))
    assert_all_close(results, [ANY_SIZE.fprop(images, kernel) for images in batches])


@pytest.mark.parametrize(
    ("convolution", "shape", "message"),
    [
        (ANY_SIZE, (2, 9, 5), "must have 6 channels"),
        (PLANNED, (2, 8, 6), r"must have size \(9\)"),
        (replace(PLANNED, image_tables=PLANNED.image_tables[:-8]), (2, 9, 6), "damaged plan"),
    ],
)
def test_bad_input_stops_the_compilation(convolution, shape, message):
    function = compiled(lambda x: convolution.fprop(x, eighths(WEIGHTS)), input_signature=[tf.TensorSpec([None] * 3)])
    with pytest.raises(BAD_INPUT, match=message):
        function.experimental_get_compiler_ir(tf.zeros(shape))("optimized_hlo")  # which runs nothing


def test_the_batch_size_may_depend_on_values_but_no_other():
    kernel = eighths(WEIGHTS)

    def passes(images, keep, axis=0):
        kept = tf.boolean_mask(images, keep, axis=axis) + 1
        outputs = PLANNED.fprop(kept, kernel, tf.ones(RAGGED.out_channels, kernel.dtype))
        return outputs, PLANNED.bprop(outputs, kernel, [9]), PLANNED.updat(kept, outputs)

    images, function = eighths(4, 9, 6), compiled(passes)
    for keep in tf.constant([[1, 0, 1, 0], [0, 1, 1, 1]]) > 0:
        for got, want in zip(function(images, keep), passes(images, keep), strict=True):
            np.testing.assert_array_equal(got, want)
    with pytest.raises(tf.errors.InvalidArgumentError, match="only the batch size may depend on a tensor's values"):
        function(images, tf.range(9) > 2, 1)


def test_fit_ends_at_the_same_weights():
    def trained(xla):
        keras.utils.set_random_seed(0)
        stack = [layers.BlocksparseConv(RAGGED, 3, padding="same", activation=name) for name in ("relu", None)]
        stack.append(layers.BlocksparseConvTranspose(RAGGED, 3, padding="same"))
        model = keras.Sequential([keras.Input((None, 6)), *stack])
        model.compile("sgd", "mse", jit_compile=xla)
        assert model.jit_compile == xla
        images = eighths(10, 9, 6)
        model.fit(images, images, batch_size=4, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    assert_all_close(trained(True), trained(False), 1e-5)


IMPORT_ORDER = """
import sys, tensorflow as tf
if sys.argv[1] == "after":
    tf.function(tf.square, jit_compile=True)(tf.ones(2))
from blocksparse import BlocksparseConv

op = BlocksparseConv([([0], [0])], (3,), (4,))

@tf.function(jit_compile=True, autograph=False)
def step(kernel, images):
    outputs = op(kernel, images)
    return [outputs, *tf.gradients(outputs, [kernel, images])]

results = [result.numpy().ravel().tolist() for result in step(tf.ones(3), tf.ones([1, 1, 4]))]
assert results == [[2, 3, 3, 2], [3, 4, 3], [2, 3, 3, 2]], results
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_import_may_come_before_or_after_other_work(when):
    run_python(IMPORT_ORDER, when)
