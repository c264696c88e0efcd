"""How much the errors within a network reach its outputs."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ._network import Hook, Layer, Network, Tensor, Values
from ._outputs import Outputs, change_of, counted, paired
from ._samples import Array, in_batches

_BATCH = 4  # a gradient keeps every layer's outputs
_LEAST_CLASSES, _COMMON_SHIFT_WEIGHT = 8, 0.1


def _is_probability(output: Array) -> bool:
    """Those are compared as logarithms, or only the few samples that are in doubt would count."""
    is_positive = output.ndim > 0 and output.size > 0 and output.shape[-1] > 1 and output.min() >= 0
    return bool(is_positive and np.allclose(output.sum(axis=-1), 1, atol=1e-2))


def _weighted(change: Array, counts: Array) -> Array:
    """A shift of all the classes' scores together changes no ranking, and yet is often most of their error."""
    change = change * counts
    if change.ndim != 2 or change.shape[1] < _LEAST_CLASSES:
        return change
    shares = np.maximum(counts.mean(axis=1, keepdims=True, dtype=np.float32), 1e-12)
    return np.asarray((change - (1 - _COMMON_SHIFT_WEIGHT) * change.mean(axis=1, keepdims=True) / shares) * counts)


def importances(network: Network, convolutions: Sequence[Layer], samples: Array) -> dict[Layer, Array]:
    """For each channel of the sums, the mean square of the gradient of a random combination of the outputs.

    It is zero where the gradient is not known.
    """
    rng, totals = np.random.default_rng(0), {own: np.zeros(own.kernel.channels[1]) for own in convolutions}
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
    seeds = {
        path: _weighted(rng.standard_normal(own.shape, np.float32), counted(own))
        / (np.maximum(own, 1e-12) if _is_probability(own) else 1)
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


def output_errors(network: Network, trials: Mapping[Layer, Hook], samples: Array) -> dict[Layer, float]:
    """The outputs' mean squared change if that one convolution is replaced."""

    def finished(values: Values, first: int, hooks: Mapping[Layer, Hook]) -> Outputs:
        for step in range(first, len(network.steps)):
            network.advance(values, step, hooks)
        return network.outputs_in(values)

    errors = dict.fromkeys(trials, 0.0)
    for batch in in_batches(samples):
        values = network.run(batch, {}, 0)
        dense = finished(dict(values), 0, {})
        for step in range(len(network.steps)):
            for own in (own for own in trials if own.step == step):
                errors[own] += _squared_change(network, finished(dict(values), step, {own: trials[own]}), dense)
            network.advance(values, step, {})
    if network.has_other_outputs:  # a layer that reaches only those must not pass for one that does not matter
        return {own: error or max(errors.values()) for own, error in errors.items()}
    return errors


def joint_errors(network: Network, versions: Sequence[Mapping[Layer, Hook]], samples: Array) -> Array:
    """For each version, the outputs' squared change if all of its convolutions are replaced."""
    errors = np.zeros(len(versions))
    for batch in in_batches(samples):
        dense = network.outputs_in(network.run(batch, {}))
        errors += [_squared_change(network, network.outputs_in(network.run(batch, own)), dense) for own in versions]
    return errors


def _squared_change(network: Network, changed: Outputs, dense: Outputs) -> float:
    total = 0.0
    for pair in paired(changed, dense, network.compared):
        new, old = (np.log(np.maximum(own, 1e-12)) for own in pair) if _is_probability(pair[1]) else pair
        total += float(np.square(_weighted(*change_of(new, old)), dtype=np.float64).sum())
    return total
