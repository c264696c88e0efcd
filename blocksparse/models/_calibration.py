"""The part of `sparsify` that turns samples into a choice of blocks and new weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from .._layer_times import cycles_with, times_of
from ..pruning import Choice, LayerReport, Report
from ..pruning._calibration import MOST_SAMPLES, calibrate, share_of
from ..pruning._cost import is_wide
from ..pruning._samples import BATCH, Array, read_samples
from ..pruning._settings import Settings
from ._graph import Graph
from ._network import KerasNetwork
from ._stock import PLAIN, read_kernel


def samples_for(model: keras.Model, data: Any) -> Array:
    samples = read_samples("calibration", data, sample_shape(model, "calibration"), MOST_SAMPLES)
    return samples.astype(model.inputs[0].dtype, copy=False)


def sample_shape(model: keras.Model, name: str) -> tuple[int | None, ...] | None:
    """None for a subclass, which does not say."""
    if (inputs := getattr(model, "inputs", None)) is None:
        return None
    if len(inputs) != 1:
        raise ValueError(f"{name} needs a model with one input, but {model.name!r} has {len(inputs)}")
    return tuple(inputs[0].shape[1:])


def predictor(model: keras.Model) -> Callable[[Array], Array]:
    """Compiled, and with a row for each sample. It leaves the model's own `predict_function` alone."""
    own = Rows(model)
    own.jit_compile = keras.config.backend() == "jax"
    return lambda batch: np.asarray(own.predict_on_batch(batch))


class Rows(keras.Model):
    """All of a model's outputs in inference, as a row for each sample."""

    def __init__(self, inner: keras.Model) -> None:
        super().__init__(name="rows")
        self.inner, self.built = inner, True

    def call(self, images: Any) -> Any:
        outputs = keras.tree.flatten(
            self.inner(images, **{"training": False} if self.inner._call_has_training_arg else {})
        )
        rows = [keras.ops.reshape(output, (keras.ops.shape(images)[0], -1)) for output in outputs]
        return keras.ops.concatenate([keras.ops.cast(own, "float32") for own in rows], axis=1)


def calibrate_layers(
    graph: Graph,
    layers: Sequence[keras.Layer],
    rows: dict[keras.Layer, LayerReport],
    samples: Array,
    density: float | Mapping[keras.Layer, float],
    settings: Settings,
    advance: Callable[[], Any],
) -> tuple[dict[keras.Layer, Choice], dict[keras.Layer, str]]:
    """The choices, and the reasons for the other layers. Changes the weights of `graph`'s model, and adds to `rows`."""
    reasons = {layer: reason for layer in layers if (reason := _obstacle(layer))}
    network = KerasNetwork(graph, [layer for layer in layers if layer not in reasons])
    taken, refused = network.survey(list(network.layers), samples[:1])
    wanted: Any
    if isinstance(density, Mapping):
        wanted = {own: density[network.layers[own]] for own in taken}
    else:
        totals = (
            Report(tuple(rows[layer] for layer in own)).flops_before for own in (map(network.layers.get, taken), rows)
        )
        wanted = share_of(density, *totals)
    choices = {}
    for own, result in calibrate(
        network, taken, samples, wanted, settings.block, settings.regroups, cycles_with, advance
    ).items():
        network.assign(own, result.weights, result.offsets)
        choices[layer := network.layers[own]] = result.choice
        before, after = times_of(own, result.choice.channel_map, BATCH)
        rows[layer] = replace(rows[layer], error=result.error, seconds_before=before, seconds_after=after)
    return choices, reasons | {network.layers[own]: reason for own, reason in refused.items()}


def _obstacle(layer: keras.Layer) -> str | None:
    if not isinstance(layer, PLAIN) or layer.groups > 1:
        return "calibration takes only plain convolutions without groups"
    return None if is_wide(kernel := read_kernel(layer)) else f"only {kernel.channels[0]} input channels"
