"""A network's steps as a Keras model, and back."""

from typing import Any

import keras
import numpy as np
from keras import layers

from .case import IMAGE, Step, images


def model_of(steps: list[Step]) -> keras.Model:
    tensors = {"images": keras.Input(IMAGE)}
    for step in steps:
        layer, weights = _layer(step)
        inputs = [tensors[name] for name in step.inputs]
        tensors[step.name] = layer(inputs if len(inputs) > 1 else inputs[0])
        layer.set_weights(weights)
    return keras.Model(tensors["images"], tensors[steps[-1].name])


def _layer(step: Step) -> tuple[Any, list[Any]]:
    """With its weights. The networks pad as "same" does, or not at all."""
    options, weights = step.options, step.weights
    window = options.get("size"), options.get("strides"), "same" if np.any(options.get("padding")) else "valid"
    match step.kind:
        case "conv" if options["groups"] == len(weights[0]):
            return layers.DepthwiseConv2D(*window, use_bias=False), [weights[0].transpose(2, 3, 0, 1)]
        case "conv":
            layer = layers.Conv2D(len(weights[0]), *window, groups=options["groups"], use_bias=False)
            return layer, [weights[0].transpose(2, 3, 1, 0)]
        case "max pool":
            return layers.MaxPooling2D(*window), []
        case "batch norm":
            return layers.BatchNormalization(epsilon=options["epsilon"]), weights
        case "pad":
            return layers.ZeroPadding2D(options["padding"]), []
        case "relu" | "relu6":
            return layers.ReLU(6.0 if step.kind == "relu6" else None), []
        case "dense":
            return layers.Dense(len(weights[0])), [weights[0].T, weights[1]]
    return {"add": layers.Add, "mean": layers.GlobalAveragePooling2D}[step.kind](), []


def fit_statistics(model: keras.Model) -> None:
    """Without them, a random network's values would shrink to subnormal numbers, which are slow."""
    norms = [layer for layer in model._flatten_layers() if isinstance(layer, layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(images(2), training=True)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def steps_in(model: keras.Model) -> list[Step]:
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
