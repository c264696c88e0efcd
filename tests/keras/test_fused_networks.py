"""What `fuse=True` changes for the sake of a whole network's speed, none of which may change a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import ChannelMap, layers, sparsify
from tests.keras.helpers import assert_close, assert_same_results, data, randomised


def bottleneck(activation="relu", shows_middle=False, size=3):
    """Its first layer has scattered blocks to find."""
    x = keras.Input((6, 6, 32))
    middle = stock.Activation(activation)(stock.BatchNormalization()(stock.Conv2D(32, size, name="wide")(x)))
    y = stock.GlobalAveragePooling2D()(stock.ReLU()(stock.Conv2D(32, 1, name="reader")(middle)))
    model, rng = randomised(keras.Model(x, [y, middle * 2] if shows_middle else y)), np.random.default_rng(0)
    kernel = model.get_layer("wide").kernel
    kernel.assign(kernel * np.where(rng.permutation(32)[:, None] // 8 == rng.permutation(32) // 8, 1, 0.01))
    return model


@pytest.mark.parametrize(
    ("options", "is_reordered"),
    [({}, True), ({"size": 1}, True), ({"shows_middle": True}, False), ({"activation": "softmax"}, False)],
)
def test_regrouped_outputs_are_put_side_by_side_where_nobody_sees_it(options, is_reordered):
    model = bottleneck(**options)
    plain, fused = (sparsify(model, 0.25, 8, fuse=fuse, verbose=False) for fuse in (False, True))
    blocks = fused.get_layer("wide").channel_map.blocks
    assert all(max(outputs) - min(outputs) == 7 for _, outputs in blocks) == is_reordered
    assert_same_results(fused, plain)
    assert_same_results(fused, plain, training=True)


def test_tiny_blocks_of_the_same_outputs_become_one():
    model = bottleneck()
    plain, fused = (sparsify(model, 0.5, (1, 4), fuse=fuse, regroup=False, verbose=False) for fuse in (False, True))
    assert [len(own.get_layer("reader").channel_map.blocks) for own in (plain, fused)] == [128, 8]
    assert_same_results(fused, plain)


def test_a_residual_that_others_read_is_not_overwritten():
    layer = layers.BlocksparseConv(ChannelMap.random(32, 32, 16, 0.5), 1)
    x = tf.random.stateless_normal((2, 5, 5, 32), (1, 2))
    before = x.numpy()

    def network(x):
        first = layer(x, residual=x)
        second = layer(x, residual=first)
        return layer(second, residual=layer(first, residual=2 * second)), first

    first = layer(x) + x
    second = layer(x) + first
    assert_close(tf.function(network)(x), (layer(second) + layer(first) + 2 * second, first))
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("shape", [(5, 4, 16), (1, 1, 16)])
@pytest.mark.parametrize("options", [{}, {"scale": False, "center": False, "momentum": 0.5}, {"epsilon": 1e-7}])
def test_a_batch_norm_trains_as_in_keras(options, shape):
    model = randomised(
        keras.Sequential(
            [
                keras.Input(shape),
                stock.Conv2D(16, 1, groups=2),
                stock.BatchNormalization(**options),
                stock.Rescaling(1.0),
            ]
        )
    )
    images, results = tf.constant(data(model, batch=3)), []
    for own in sparsify(model, verbose=False), model:
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = own(images, training=True)
            loss = tf.reduce_sum(tf.sin(outputs))
        vectors = own.trainable_weights[2:]
        results.append([outputs, tape.gradient(loss, [images, *vectors]), [w.value for w in own.non_trainable_weights]])
    assert_close(*results, tolerance=1e-3)
