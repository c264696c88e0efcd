"""The ResNet-50 example, on a narrow network of random weights."""

import numpy as np
import resnet50
import resnet50_weights
import tensorflow as tf

from blocksparse import sparsify
from tests.keras.helpers import assert_close, sparse_layers
from tests.tensorflow import counts


def test_inference_is_one_op_for_each_convolution_and_packs_only_once():
    stock = resnet50.keras_model(resnet50_weights.random_weights(16), image_size=32)
    sparse, report = sparsify(stock, density=0.25, block=4, fuse=True, verbose=False, return_report=True)
    assert [row.density for row in report.layers] == [1] + [0.25] * 52
    for layer in sparse_layers(
        sparsify(stock, density=0.25, block=4, verbose=False)
    ):  # whose channels keep their order
        stock.get_layer(layer.name).kernel.assign(layer.dense_kernel())
    first, second = tf.constant(np.random.default_rng(0).standard_normal((2, 2, 32, 32, 3)), tf.float32)

    infer = resnet50.trace(sparse, first)
    pooling, classifier = {"Pad": 1, "MaxPool": 1, "Mean": 1}, {"MatMul": 1, "BiasAdd": 1}
    assert resnet50.computing_ops(infer) == {"BlocksparseFusedFprop": 53} | pooling | classifier

    for images, packing_calls in (first, 53), (second, 0):
        before = counts.packing_calls()
        assert_close(infer(images), stock(images))
        assert counts.packing_calls() - before == packing_calls
