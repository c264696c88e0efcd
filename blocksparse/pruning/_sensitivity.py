"""How much the errors within a network reach its outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ._channels import Channels
from ._network import Hook, Hooks, Layer, Network, Tensor, Values
from ._outputs import Outputs, as_compared, change_of, counted, is_probability, paired
from ._rounding import Range, Rounding
from ._samples import Array, enough, in_batches
from ._structures import Path

_BATCH = 4  # a gradient keeps every layer's outputs
_LEAST_CLASSES, _COMMON_SHIFT_WEIGHT = 8, 0.1
_ROUNDED_SAMPLES = 4
# A tensor stays in floats if rounding it alone costs the outputs this share of their variance, and this much more for
# each share of the operations that then stays in floats too.
_ROUNDING_ERROR, _ROUNDING_PRICE = 0.03**2, 0.25


def _weighted(change: Array, counts: Array) -> Array:
    """A shift of all the classes' scores together changes no ranking, and yet is often most of their error."""
    change = change * counts
    if change.ndim != 2 or change.shape[1] < _LEAST_CLASSES:
        return change
    shares = np.maximum(counts.mean(axis=1, keepdims=True, dtype=np.float32), 1e-12)
    return np.asarray((change - (1 - _COMMON_SHIFT_WEIGHT) * change.mean(axis=1, keepdims=True) / shares) * counts)


def importances(network: Network, convolutions: Sequence[Layer], samples: Array) -> dict[Layer, Array]:
    """For each channel of the sums, the mean square of the gradient of a random combination of the outputs.

    It is zero where the gradient is not known, and estimated for a network that has none.
    """
    rng, totals = np.random.default_rng(0), {own: np.zeros(own.kernel.channels[1]) for own in convolutions}
    if not network.has_gradients:
        estimates = Channels(network, samples).importances
        return {own: estimates.get(own.node.outputs[0], totals[own]) for own in convolutions}
    for batch in in_batches(samples, _BATCH):
        if (gradients := _gradients(network, convolutions, batch, rng)) is None:
            return totals
        for own, gradient in zip(convolutions, gradients, strict=True):
            by_channel = gradient if own.channels_last else np.moveaxis(gradient, 1, -1)
            squares = np.nan_to_num(np.square(by_channel), copy=False, posinf=0)
            totals[own] += squares.reshape(-1, by_channel.shape[-1]).sum(axis=0)
    if not any(total.any() for total in totals.values()):
        silenced = {own: network.hook(own, 0 * own.kernel.matrix()) for own in convolutions}
        if joint_errors(network, [silenced], samples[:_BATCH]).any():
            raise ValueError(
                "no output of the model has a gradient, which calibration needs. Let it return one that is not "
                "detached, rounded or an argmax, such as its logits"
            )
    return totals


def _gradients(
    network: Network, convolutions: Sequence[Layer], batch: Array, rng: np.random.Generator
) -> list[Array] | None:
    """With respect to each convolution's sums."""
    dense = network.outputs_in(network.run(batch, {}))
    largest = max(float(own.max()) for own in network.compared.values()) or 1  # small seeds would vanish in float16
    seeds = {
        path: _weighted(rng.standard_normal(own.shape, np.float32), counted(own))
        * (_weights(network, path, own) / largest)
        / (np.maximum(own, 1e-12) if is_probability(own) else 1)
        for path, own in dense.items()
        if path in network.compared
    }
    zeros = [np.zeros((own.sums_shape[0] * len(batch), *own.sums_shape[1:]), np.float32) for own in convolutions]
    hooks: dict[Layer, Hook] = {}

    def disturbed(errors: list[Tensor]) -> list[Tensor]:
        pairs = zip(convolutions, errors, strict=True)
        hooks.update({own: network.hook(own, own.kernel.matrix(), error) for own, error in pairs})
        outputs = network.floats_in(network.run(batch, {}))
        return [outputs[path] for path in seeds]

    # The hooks stay through the backward pass, in which a model with activation checkpoints runs its layers again.
    with network.intercepting({own: partial(lambda own, images: hooks[own](images), own) for own in convolutions}):
        return network.gradients(disturbed, zeros, list(seeds.values()))


def output_errors(network: Network, trials: Hooks, samples: Array) -> dict[Any, float]:
    """The outputs' squared change, as a share of their variance, if that one convolution or rounding is replaced."""
    places = {own: own.step if isinstance(own, Layer) else network.steps.index(own) for own in trials}

    def finished(values: Values, first: int, hooks: Hooks) -> Outputs:
        for step in range(first, len(network.steps)):
            network.advance(values, step, hooks)
        return network.outputs_in(values)

    def errors_on(batch: Array) -> list[float]:
        values, found = network.run(batch, {}, 0), {}
        dense = finished(dict(values), 0, {})
        for step in range(len(network.steps)):
            for own in (own for own in trials if places[own] == step):
                found[own] = _squared_change(network, finished(dict(values), step, {own: trials[own]}), dense)
            network.advance(values, step, {})
        return [found[own] for own in trials]

    means = np.mean(list(network.map(errors_on, in_batches(samples, network.batch))), axis=0)
    if network.has_other_outputs:  # a layer that reaches only those must not pass for one that does not matter
        means = np.where(means, means, means.max(initial=0))
    return dict(zip(trials, means.tolist(), strict=True))


def harmless_roundings(network: Network, layers: Sequence[Layer], samples: Array) -> list[Rounding]:
    """Of the network's. Some tensors have outliers that matter, beside small values that matter too."""
    trials = {own: lambda values: Range.of([values])(values) for own in network.steps if isinstance(own, Rounding)}
    errors = output_errors(network, trials, samples[: enough(samples, _ROUNDED_SAMPLES)]) if trials else {}
    total = sum(own.node.operations or 0 for own in layers) or 1

    def share(rounding: Rounding) -> float:
        return sum(own.node.operations or 0 for own in layers if own.node.inputs == rounding.outputs) / total

    return [own for own, error in errors.items() if error <= _ROUNDING_ERROR + _ROUNDING_PRICE * share(own)]


def joint_errors(network: Network, versions: Sequence[Hooks], samples: Array) -> Array:
    """For each version, the outputs' squared change if all of its convolutions are replaced."""

    def errors_on(batch: Array) -> list[float]:
        dense = network.outputs_in(network.run(batch, {}))
        return [_squared_change(network, network.outputs_in(network.run(batch, own)), dense) for own in versions]

    return np.asarray(np.sum(list(network.map(errors_on, in_batches(samples, network.batch))), axis=0))


def _squared_change(network: Network, changed: Outputs, dense: Outputs) -> float:
    total = 0.0
    for path, new, old in paired(changed, dense, network.compared):
        change, counts = change_of(as_compared(new, old), as_compared(old, old))
        total += float(np.square(_weighted(change * _weights(network, path, old), counts), dtype=np.float64).sum())
    return total / len(network.compared)


def _weights(network: Network, path: Path, output: Array) -> Array:
    """A model that branches on values may give an output of another shape than the survey saw."""
    weights = network.compared[path]
    sizes = zip(weights.shape[::-1], output.shape[::-1], strict=False)
    return weights if weights.ndim <= output.ndim and all(own in (1, size) for own, size in sizes) else weights.mean()
