"""The ops on a GPU, against themselves in float64 on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, ChannelMap, core, layers
from blocksparse.core import _c_api
from blocksparse.tensorflow import Epilogue
from tests.cuda.routed import FROM_4_CHANNELS, MIXED
from tests.tensorflow.oracle import RAGGED, normal, value_and_gradients

pytestmark = [
    pytest.mark.real_gpu,
    pytest.mark.skipif(not tf.config.get_visible_devices("GPU"), reason="TensorFlow sees no GPU"),
]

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


@pytest.mark.parametrize("mode", ["eager", "static size", "any size", "xla"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("channel_map", "data_format"), [(GROUPS, "channels_last"), (RAGGED, "channels_first")])
@pytest.mark.parametrize("kind", [layers.BlocksparseConv, layers.BlocksparseConvTranspose])
def test_a_layer_and_its_gradients(kind, channel_map, data_format, dtype, mode):
    channels = channel_map.in_channels
    shape = (3, 11, 9, channels) if data_format == "channels_last" else (3, channels, 11, 9)

    def results(device, dtype):
        with tf.device("CPU:0"):
            layer = kind(channel_map, 3, (2, 1), "same", data_format, activation="relu", dtype=dtype)
            layer.build(shape)
            arrays = [tf.cast(eighths(*own), dtype) for own in (shape, layer.kernel.shape, layer.bias.shape)]

        def apply(images, kernel, bias):
            return layer._convolve(images, kernel, Epilogue({"bias": bias}, activation="relu"))

        if mode != "eager":
            known = [size if mode == "static size" or size == channels else None for size in shape]
            specs = [tf.TensorSpec(own, dtype) for own in (known, arrays[1].shape, arrays[2].shape)]
            apply = tf.function(apply, input_signature=specs, jit_compile=mode == "xla")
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


@pytest.mark.parametrize("prefer", ["fastest", "autotune", "limited_workspace", "no_workspace"])
@pytest.mark.parametrize("size", [(9, 8), (None, None)], ids=["static size", "any size"])
@pytest.mark.parametrize("xla", [False, True])
def test_a_layer_on_cudnn(prefer, size, xla):
    layer = layers.BlocksparseConv(MIXED, 3, padding="same", cudnn_prefer=prefer, cudnn_rule=FROM_4_CHANNELS)
    layer.build((None, *size, 24))
    arrays = [eighths(*shape).astype("float32") for shape in ((2, 9, 8, 24), layer.kernel.shape, (24,))]

    def apply(images, kernel, bias):
        return layer._convolve(images, kernel, Epilogue({"bias": bias}))

    specs = [tf.TensorSpec(shape) for shape in ((None, *size, 24), layer.kernel.shape, (24,))]
    with tf.device("CPU:0"):
        want = value_and_gradients(apply, *arrays)
    with tf.device(GPU):
        function = tf.function(apply, input_signature=specs, jit_compile=xla)
        assert max(map(error, value_and_gradients(function, *arrays), want)) < 1e-4
        apply(*map(tf.constant, arrays))  # an eager op runs on this thread, whose report we can read
    assert core.last_cudnn_report().calls == 2 or prefer == "no_workspace"


SHORT_OF_MEMORY = """
import pathlib, sys, numpy as np, tensorflow as tf
from blocksparse.core import _c_api
_c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1])
gpu = tf.config.get_visible_devices("GPU")[0]
tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(memory_limit=1024)])
from blocksparse import BlocksparseConv, CudnnRule, core

# The copies take 512 MiB.
blocks = [(range(8), range(8))] * 32
op = BlocksparseConv(blocks, (1,), (512,), cudnn_rule=CudnnRule(1, 1, 1), workspace_byte_limit=2**32)
arguments = tf.ones([op.sizeF]), tf.ones(op.i_shape(512))
filling = tf.fill([700 * 2**18], 1.0)
for calls in (0, 0, 1):
    if calls:
        del filling
    np.testing.assert_allclose(op(*arguments), 256, rtol=1e-3)
    assert core.last_cudnn_report().calls == calls, core.last_cudnn_report()
"""


def test_a_failed_allocation_for_cudnn_is_one_warning_and_training_goes_on():
    variables = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "1"}
    command = [sys.executable, "-c", SHORT_OF_MEMORY, _c_api.CORE_LIBRARY]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("blocksparse: the GPU has no room")) == (0, 1), done.stderr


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
    assert model.jit_compile
    losses = model.fit(images, images, batch_size=16, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 4
