"""The ops on a GPU, against themselves in float64 on the CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, ChannelMap, core, layers
from tests.tensorflow.oracle import RAGGED, normal, value_and_gradients

pytestmark = pytest.mark.skipif(not tf.config.get_visible_devices("GPU"), reason="TensorFlow sees no GPU")

GPU = "GPU:0"
GROUPS = ChannelMap.grouped(64, 64, 4)
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-5, "float64": 1e-12}


@pytest.fixture(autouse=True)
def no_fallback_and_no_tf32():
    soft, tf32 = tf.config.get_soft_device_placement(), tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.set_soft_device_placement(False)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    core.force_cuda_kernel(None)
    tf.config.set_soft_device_placement(soft)
    tf.config.experimental.enable_tensor_float_32_execution(tf32)


def eighths(*shape):
    """Exact in every dtype, and so are their sums in float32, so ReLU cuts the same elements on both sides."""
    return np.round(normal(*shape) * 8) / 8


def error(got, want):
    return np.abs(got.numpy().astype(np.float64) - want.numpy()).max() / np.abs(want.numpy()).max()


@pytest.mark.parametrize("mode", ["eager", "static size", "any size"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("channel_map", "data_format"), [(GROUPS, "channels_last"), (RAGGED, "channels_first")])
def test_a_layer_and_its_gradients(channel_map, data_format, dtype, mode):
    channels = channel_map.in_channels
    shape = (3, 11, 9, channels) if data_format == "channels_last" else (3, channels, 11, 9)

    def results(device, dtype):
        with tf.device("CPU:0"):
            layer = layers.BlocksparseConv(channel_map, 3, (2, 1), "same", data_format, activation="relu", dtype=dtype)
            layer.build(shape)
            arrays = [tf.cast(eighths(*own), dtype) for own in (shape, layer.kernel.shape, layer.bias.shape)]

        def apply(images, kernel, bias):
            return layer._convolve(images, kernel, bias, "relu")

        if mode != "eager":
            known = [size if mode == "static size" or size == channels else None for size in shape]
            specs = [tf.TensorSpec(own, dtype) for own in (known, arrays[1].shape, arrays[2].shape)]
            apply = tf.function(apply, input_signature=specs)
        with tf.device(device):
            return value_and_gradients(apply, *arrays)

    for got, want in zip(results(GPU, dtype), results("CPU:0", "float64"), strict=True):
        assert got.device.endswith(GPU)
        assert error(got, want) <= TOLERANCES[dtype]


def run_op(device, dtype, batch=8):
    op = BlocksparseConv(GROUPS, (3, 3), (16, 16))
    arrays = [normal(*shape).astype(dtype) for shape in ([op.sizeF], op.i_shape(batch))]
    with tf.device(device):
        return value_and_gradients(op, *arrays)


def test_the_tf32_switch_is_obeyed():
    want = run_op("CPU:0", "float64")
    assert max(map(error, run_op(GPU, "float32"), want)) < 1e-5
    tf.config.experimental.enable_tensor_float_32_execution(True)
    has_tf32 = core.cuda_device().architecture >= 80
    core.force_cuda_kernel("mma16" if has_tf32 else "fma")
    errors = list(map(error, run_op(GPU, "float32"), want))
    assert max(errors) < 5e-3
    assert (min(errors) > 1e-5) == has_tf32


def test_calls_repeat_bit_for_bit_and_keep_no_memory():
    first = [result.numpy() for result in run_op(GPU, "float16")]
    used = []
    for _ in range(5):
        for got, want in zip([result.numpy() for result in run_op(GPU, "float16")], first, strict=True):
            np.testing.assert_array_equal(got, want)
        used.append(tf.config.experimental.get_memory_info(GPU)["current"])
    assert used[-1] <= used[0]


def test_an_empty_batch_has_a_zero_filter_gradient():
    outputs, kernel_gradient, _ = run_op(GPU, "float32", batch=0)
    assert outputs.shape[0] == 0 and not kernel_gradient.numpy().any()


def test_a_model_trains():
    tf.config.set_soft_device_placement(True)  # for its input pipeline
    keras.utils.set_random_seed(0)
    images = normal(64, 8, 8, 64).astype("float32")
    with tf.device(GPU):
        model = keras.Sequential([keras.Input((8, 8, 64)), layers.BlocksparseConv(GROUPS, 3, padding="same")])
        model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(images, images, batch_size=16, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 4
