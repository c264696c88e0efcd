"""Inference packs a layer's weights once, never serves stale ones, and frees what it has kept."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, ChannelMap, layers
from blocksparse.core._dlpack import memory_of
from tests.tensorflow.counts import hashing_calls, live_count, packing_calls
from tests.tensorflow.oracle import assert_all_close, normal

MAP = ChannelMap.grouped(16, 16, 2)
IMAGES = tf.constant(normal(2, 7, 16), tf.float32)


def make_layer(dtype=None):
    layer = layers.BlocksparseConv(MAP, 3, batch_norm=keras.layers.BatchNormalization(), dtype=dtype)
    layer.build(IMAGES.shape)
    return layer


def model_of(layer):
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])


def expected(weights):
    kernel, bias, gamma, beta, mean, variance = (np.array(weight.numpy(), np.float64) for weight in weights)
    windows = np.lib.stride_tricks.sliding_window_view(IMAGES.numpy(), 3, axis=1).reshape(2, 5, 2, 8, 3)
    sums = np.einsum("npgct,gkct->npgk", windows, kernel.reshape(2, 8, 8, 3)).reshape(2, 5, 16)
    return gamma * (sums + bias - mean) / np.sqrt(variance + 1e-3) + beta


def assert_right_and_packed_once(infer, weights, tolerance=1e-4):
    assert_all_close([infer(IMAGES)], [expected(weights)], tolerance)
    before = packing_calls()
    assert_all_close([infer(IMAGES)], [expected(weights)], tolerance)
    assert packing_calls() == before


def aligned(values):
    """TensorFlow may borrow, rather than copy, an array that starts at a multiple of 64 bytes."""
    memory = np.empty(values.size + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: values.size]
    array[:] = values
    return array


@pytest.fixture(params=["eager", "graph", "xla", "saved model"])
def inference(request, tmp_path):
    """A function of the images, and the `tf.Variable`s that it reads."""
    layer = make_layer()
    if request.param == "saved model":
        model_of(layer).export(tmp_path, verbose=False)
        loaded = tf.saved_model.load(tmp_path)
        by_name = {variable.name.split("/")[-1].split(":")[0]: variable for variable in loaded.variables}
        yield loaded.serve, [by_name[weight.name] for weight in layer.weights]
        return
    traced = tf.function(layer, jit_compile=request.param == "xla", autograph=False)
    yield layer if request.param == "eager" else traced, [weight.value for weight in layer.weights]


def test_every_kind_of_update_is_seen(inference):
    infer, weights = inference
    before = packing_calls()
    assert_right_and_packed_once(infer, weights)
    assert packing_calls() == before + 1
    for weight in weights:
        weight.assign(1 + abs(normal(*weight.shape)).astype(np.float32))
        assert_right_and_packed_once(infer, weights)
        weight.assign_add(tf.ones(weight.shape))
        assert_right_and_packed_once(infer, weights)

    kernel = weights[0]
    steps = [
        lambda: tf.raw_ops.ResourceApplyGradientDescent(var=kernel.handle, alpha=0.5, delta=tf.ones(kernel.shape)),
        tf.function(lambda: kernel.assign_sub(kernel / 2)[0], autograph=False),
        tf.function(lambda: kernel.assign(-kernel)[0], jit_compile=True, autograph=False),
    ]
    for step in steps:
        step()
        assert_right_and_packed_once(infer, weights)

    # From the first of these on, TensorFlow copies the variable at every read.
    for step in (kernel.scatter_add, lambda rows: kernel[3:5].assign(rows.values), kernel.scatter_mul):
        step(tf.IndexedSlices(tf.constant([5.0, -7.0]), tf.constant([0, 100])))
        assert_all_close([infer(IMAGES)], [expected(weights)], 1e-4)


@pytest.mark.parametrize("xla", [False, True])
def test_keras_loads_and_trains_between_predictions(tmp_path, xla):
    model, other = model_of(make_layer()), model_of(make_layer())
    model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=xla)
    other.save_weights(tmp_path / "other.weights.h5")
    checkpoint = tf.train.Checkpoint(weights=[weight.value for weight in model.weights])
    checkpoint.write(str(tmp_path / "first"))
    for step in (
        lambda: None,
        lambda: model.train_on_batch(IMAGES, IMAGES[:, :5]),
        lambda: model.load_weights(tmp_path / "other.weights.h5"),
        lambda: checkpoint.read(str(tmp_path / "first")),
        lambda: model.set_weights([2 * weight for weight in model.get_weights()]),
    ):
        step()
        assert_right_and_packed_once(model.predict_on_batch, model.weights)


def test_an_update_between_two_calls_in_one_graph_is_seen():
    layer = make_layer()

    @tf.function(autograph=False)
    def twice():
        first = layer(IMAGES)
        layer.kernel.value.assign_add(tf.ones(layer.kernel.shape))
        return first, layer(IMAGES)

    for _ in range(3):
        before = expected(layer.weights)
        assert_all_close(twice(), [before, expected(layer.weights)], 1e-4)


def test_mixed_precision_rounds_the_filter_once():
    layer = make_layer("mixed_float16")
    for _ in range(2):
        layer.kernel.assign(-layer.kernel)
        assert_right_and_packed_once(layer, layer.weights, 1e-2)


def test_memory_that_numpy_owns_may_change_behind_a_variable():
    layer = make_layer()
    array = aligned(normal(*layer.kernel.shape))
    layer.kernel.value.assign(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
    for _ in range(2):
        array += 1
        np.testing.assert_array_equal(layer.kernel.numpy(), array)
        assert_right_and_packed_once(layer, layer.weights)


def exported(variable, export=tf.experimental.dlpack.to_dlpack):
    """A writable view, which lasts as long as the array does."""
    capsule = export(tf.convert_to_tensor(variable))
    address, size = memory_of(capsule)
    memory = (ctypes.c_float * (size // 4)).from_address(address)
    memory.capsule = capsule
    return np.ctypeslib.as_array(memory)


VIEWS = {
    "to_dlpack": exported,
    "__dlpack__": lambda variable: exported(variable, lambda tensor: tensor.__dlpack__()),
    "__array__": lambda variable: tf.convert_to_tensor(variable).__array__(),
}


def test_a_write_through_a_view_is_seen(inference):
    infer, weights = inference
    for view_of in VIEWS.values():
        for weight in weights:
            for is_called_first in (False, True):
                weight.assign(weight + 0.5)
                if is_called_first:
                    infer(IMAGES), infer(IMAGES)
                view = view_of(weight)
                for _ in range(2):
                    view[3] += 1
                    assert_right_and_packed_once(infer, weights)
                view[4] += 1
                assert weight.numpy()[4] == view[4]
                del view
                assert_right_and_packed_once(infer, weights)


def test_a_write_through_a_view_that_ends_before_the_next_call_is_seen(inference):
    infer, weights = inference
    for name, view_of in VIEWS.items():
        for weight in weights:
            infer(IMAGES), infer(IMAGES)
            view_of(weight)[... if name == "__array__" else 3] += 1
            assert_right_and_packed_once(infer, weights)


@pytest.mark.parametrize("inference", ["eager", "graph", "saved model"], indirect=True)
def test_a_filter_is_hashed_only_while_it_is_exposed(inference):
    infer, weights = inference

    def hashes():
        infer(IMAGES)
        before = hashing_calls()
        exported(infer(IMAGES))  # other tensors may be
        infer(IMAGES)
        return hashing_calls() - before

    assert hashes() == 0
    view = exported(weights[0])
    assert hashes() == 2
    view = exported(weights[1])
    view += 1
    assert hashes() == 0


def test_layers_that_share_buffers_but_read_them_otherwise_keep_their_own():
    dense = ChannelMap.grouped(4, 4, 1)
    first, second = layers.BlocksparseConv(dense, 3), layers.BlocksparseConvTranspose(dense, 3)
    third = layers.BlocksparseConv([([3, 2, 1, 0], range(4))], 3)
    images, shared = IMAGES[..., :4], [tf.constant(normal(size), tf.float32) for size in (48, 4)]
    for layer in (first, second, third) * 2:
        if not layer.built:
            layer.build(images.shape)
            layer.kernel.value.assign(shared[0]), layer.bias.value.assign(shared[1])
        assert_all_close([layer(images)], [layer(images, training=True)], 1e-5)


def test_an_op_object_prepares_variables_alone():
    op = BlocksparseConv(MAP, (3,), (16,))
    kernel, images = tf.Variable(tf.ones(op.f_shape())), tf.ones([1, 16, 16])
    for factor in (1, 2):
        kernel.assign(tf.fill(op.f_shape(), float(factor)))
        before = packing_calls()
        assert [round(float(op(kernel, images)[0, 0, 1])) for _ in range(3)] == [24 * factor] * 3
        assert packing_calls() == before + 1
    op(constant := tf.identity(kernel), images), op(constant, images)
    assert packing_calls() == before + 3


def test_a_reference_variable_is_never_prepared():
    op = BlocksparseConv(MAP, (3,), (16,))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        kernel = tf.compat.v1.Variable(tf.ones(op.sizeF), use_resource=False)
        outputs, update = op(kernel, tf.ones([1, 16, 16])), kernel.assign_add(tf.ones(op.sizeF))
        session.run(kernel.initializer)
        for factor in (1, 2, 3):
            assert session.run(outputs)[0, 0, 1] == pytest.approx(24 * factor)
            session.run(update)


def test_threads_see_whole_weights_while_another_assigns():
    layer = make_layer()
    kernels, answers = [tf.constant(normal(*layer.kernel.shape, seed=seed), tf.float32) for seed in (0, 1)], []
    for kernel in kernels:
        layer.kernel.assign(kernel)
        answers.append(expected(layer.weights))
    infer = tf.function(layer, autograph=False).get_concrete_function(IMAGES)

    def step(index):
        if index % 5 == 0:
            layer.kernel.assign(kernels[index % 2] + 0)
        outputs = infer(IMAGES)
        return any(np.allclose(outputs, answer, atol=1e-4) for answer in answers)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(step, range(200)))


def settled_count():
    gc.collect()
    return live_count()


@pytest.mark.parametrize("traced", [False, True])
def test_old_weights_are_dropped_and_the_last_go_with_the_layer(traced):
    before, layer = settled_count(), make_layer()
    infer = tf.function(layer, autograph=False) if traced else layer
    for _ in range(20):
        layer.bias.assign(layer.bias + 1)
        infer(IMAGES)
        assert live_count() == before + 1
    del layer, infer
    gc.collect()  # Keras's cycles take two rounds
    assert settled_count() == before


def test_training_keeps_nothing():
    before, layer = settled_count(), layers.BlocksparseConv(ChannelMap.grouped(16, 6, 2), 3)
    layer(IMAGES, training=True)
    with tf.GradientTape() as tape:
        outputs = layer(IMAGES)
    assert live_count() == before
    layer(IMAGES)
    assert live_count() == before + 1
    tape.gradient(outputs, layer.kernel)  # an update is coming, which would have to copy a buffer that is held
    assert live_count() == before
