"""A small model of our layers, and its twin of Keras's own with the same weights."""

import keras
import numpy as np

from blocksparse import ChannelMap
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.tensorflow.oracle import full, normal

IMAGES, TARGETS = normal(8, 6, 6, 4).astype(np.float32), normal(8, 6, 6, 3).astype(np.float32)

_DOWN = {"kernel_size": 3, "strides": 2, "padding": "same", "activation": "relu"}
_UP = {"kernel_size": (2, 4), "strides": 2, "padding": "same"}


def twin_layers(**options):
    """Ours and Keras's: a grouped convolution and a transposed one. Each pair has the same free weights."""
    ours = [
        BlocksparseConv(ChannelMap.grouped(4, 6, 2), **_DOWN, **options),
        BlocksparseConvTranspose(full(6, 3), **_UP, **options),
    ]
    theirs = [keras.layers.Conv2D(6, groups=2, **_DOWN, **options), keras.layers.Conv2DTranspose(3, **_UP, **options)]
    for own, twin in zip(ours, theirs, strict=True):
        for layer in (own, twin):
            layer.build((None, None, None, own.channel_map.in_channels))
        own.set_weights([normal(*weight.shape) / 4 for weight in own.weights])
    weights = weights_as_in_keras(ours)
    theirs[0].set_weights(weights[:2])
    theirs[1].set_weights(weights[2:])
    return ours, theirs


def weights_as_in_keras(layers):
    """The weights of our two layers, in the shapes of their twins'."""
    (down, down_bias), (up, up_bias) = (layer.get_weights() for layer in layers)
    down, up = (kernel.transpose(2, 3, 1, 0) for kernel in (down.reshape(6, 2, 3, 3), up.reshape(6, 3, 2, 4)))
    return [down, down_bias, up, up_bias]


def weights_of(layers):
    return [weight for layer in layers for weight in layer.get_weights()]


def sequential(layers):
    return keras.Sequential([keras.Input((None, None, 4)), *layers])


def fit(model, batch_size=3):
    """Returns the loss of each of two epochs."""
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    return model.fit(IMAGES, TARGETS, batch_size=batch_size, epochs=2, shuffle=False, verbose=0).history["loss"]
