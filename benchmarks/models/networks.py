"""The stock networks in Keras, with random weights, and as steps for the other frameworks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import layers

from .case import CLASSES, IMAGE, Step, images


def _unit(x: Any, filters: int, size: int, strides: int = 1, groups: int = 1) -> Any:
    x = layers.Conv2D(filters, size, strides, "same", groups=groups, use_bias=False)(x)
    return layers.BatchNormalization()(x)


def _stage(x: Any, depth: int, inner: int, outer: int, groups: int, first_strides: int) -> Any:
    for index in range(depth):
        strides = 1 if index else first_strides
        branch = layers.ReLU()(_unit(x, inner, 1))
        branch = layers.ReLU()(_unit(branch, inner, 3, strides, groups))
        shortcut = x if index else _unit(x, outer, 1, strides)
        x = layers.ReLU()(layers.Add()([_unit(branch, outer, 1), shortcut]))
    return x


def _classifier(inputs: Any, x: Any) -> keras.Model:
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def resnext50() -> keras.Model:
    """32 groups of width 4."""
    inputs = keras.Input(IMAGE)
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(_unit(inputs, 64, 7, strides=2)))
    for stage, depth in enumerate((3, 4, 6, 3)):
        x = _stage(x, depth, 128 << stage, 256 << stage, 32, 2 if stage else 1)
    return _classifier(inputs, x)


def regnetx() -> keras.Model:
    """RegNetX-800MF, whose groups are 16 wide."""
    inputs = keras.Input(IMAGE)
    x = layers.ReLU()(_unit(inputs, 32, 3, strides=2))
    for depth, width in zip((1, 3, 7, 5), (64, 128, 288, 672), strict=True):
        x = _stage(x, depth, width, width, width // 16, 2)
    return _classifier(inputs, x)


_NETWORKS: dict[str, Callable[[], keras.Model]] = {
    "resnet50": lambda: keras.applications.ResNet50(weights=None, classifier_activation=None),
    "resnext50": resnext50,
    "regnetx": regnetx,
    "mobilenetv2": lambda: keras.applications.MobileNetV2(IMAGE, weights=None, classifier_activation=None),
}


def fit_statistics(model: keras.Model) -> None:
    """Without them, a random network's values would shrink to subnormal numbers, which are slow."""
    norms = [layer for layer in model._flatten_layers() if isinstance(layer, layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(images(2), training=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


@cache
def stock(name: str) -> keras.Model:
    if name not in _NETWORKS:
        return keras.saving.load_model(name)
    keras.utils.set_random_seed(0)
    model = _NETWORKS[name]()
    fit_statistics(model)
    return model


def steps_of(model: keras.Model) -> list[Step]:
    names = {id(model.input): "images"} | {id(layer.output): layer.name for layer in model.layers[1:]}
    return [
        Step(layer.name, kind, [names[id(tensor)] for tensor in keras.tree.flatten(layer.input)], options, weights)
        for layer in model.layers[1:]
        for kind, options, weights in [_describe(layer)]
    ]


def _describe(layer: Any) -> tuple[str, dict[str, Any], list[Any]]:
    weights = layer.get_weights()
    match type(layer):
        case layers.Conv2D:
            kernel = weights[0].transpose(3, 2, 0, 1)
            return "conv", _window(layer, layer.kernel_size) | {"groups": layer.groups}, [kernel, *weights[1:]]
        case layers.DepthwiseConv2D:
            kernel = weights[0].transpose(2, 3, 0, 1)
            return "conv", _window(layer, layer.kernel_size) | {"groups": len(kernel)}, [kernel, *weights[1:]]
        case layers.MaxPooling2D:
            return "max pool", _window(layer, layer.pool_size), []
        case layers.BatchNormalization:
            return "batch norm", {"epsilon": layer.epsilon}, weights
        case layers.ZeroPadding2D:
            return "pad", {"padding": layer.padding}, []
        case layers.ReLU | layers.Activation:
            return "relu6" if getattr(layer, "max_value", None) else "relu", {}, []
        case layers.Dense:
            return "dense", {}, [weights[0].T, weights[1]]
    return {layers.Add: "add", layers.GlobalAveragePooling2D: "mean"}[type(layer)], {}, []


def _window(layer: Any, size: tuple[int, int]) -> dict[str, Any]:
    totals = np.maximum((np.array(layer.output.shape[1:3]) - 1) * layer.strides + size - layer.input.shape[1:3], 0)
    padding = [(total // 2, total - total // 2) for total in totals.tolist()]
    return {"size": tuple(size), "strides": tuple(layer.strides), "padding": padding}
