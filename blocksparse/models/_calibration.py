"""The part of `sparsify` that turns samples into a choice of blocks and new weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from ..pruning._calibration import MOST_SAMPLES, Calibrated, calibrate
from ..pruning._samples import Array, read_samples
from ._graph import Graph
from ._network import KerasNetwork


def samples_for(model: keras.Model, name: str, data: Any, most: int = MOST_SAMPLES) -> Array:
    return read_samples(name, data, sample_shape(model, name), most).astype(model.inputs[0].dtype, copy=False)


def sample_shape(model: keras.Model, name: str) -> tuple[int | None, ...]:
    if len(model.inputs) != 1:
        raise ValueError(f"{name} needs a model with one input, but {model.name!r} has {len(model.inputs)}")
    return tuple(model.inputs[0].shape[1:])


def calibrate_layers(
    graph: Graph,
    layers: Sequence[keras.Layer],
    samples: Array,
    density: float | Mapping[keras.Layer, float],
    block: Sequence[int],
    advance: Callable[[], Any],
) -> dict[keras.Layer, Calibrated]:
    """Changes the weights of `graph`'s model."""
    network = KerasNetwork(graph, list(layers), samples[:1])
    convolutions = {layer: unit.convolution for layer, unit in network.units.items()}
    wanted = {own: density[layer] for layer, own in convolutions.items()} if isinstance(density, Mapping) else density
    results = calibrate(network, samples, wanted, block, advance) if convolutions else {}
    return {layer: results[own] for layer, own in convolutions.items()}
