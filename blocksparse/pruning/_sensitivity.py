"""How much the errors within a network reach its outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from ._network import Convolution, Hook, Network, Tensor, Values
from ._samples import Array, in_batches

_BATCH = 4  # a gradient keeps every layer's outputs
_LEAST_CLASSES, _COMMON_SHIFT_WEIGHT = 8, 0.1


def _is_probability(output: Array) -> bool:
    """Those are compared as logarithms, or only the few samples that are in doubt would count."""
    return bool(output.shape[-1] > 1 and output.min() >= 0 and np.allclose(output.sum(axis=-1), 1, atol=1e-2))


def _weighted(change: Array) -> Array:
    """A shift of all the classes' scores together changes no ranking, and yet is often most of their error."""
    is_scores = change.ndim == 2 and change.shape[1] >= _LEAST_CLASSES
    return change - (1 - _COMMON_SHIFT_WEIGHT) * change.mean(axis=1, keepdims=True) if is_scores else change


def importances(network: Network, convolutions: Sequence[Convolution], samples: Array) -> dict[Convolution, Array]:
    """For each channel of the sums, the mean square of the gradient of a random combination of the outputs."""
    rng, totals = np.random.default_rng(0), {own: np.zeros(own.kernel.channels[1]) for own in convolutions}
    for batch in in_batches(samples, _BATCH):

        def disturbed(errors: list[Tensor], batch: Array = batch) -> list[Tensor]:
            pairs = zip(convolutions, errors, strict=True)
            values = network.run(batch, {own: network.hook(own, own.kernel.matrix(), error) for own, error in pairs})
            return [values[key] for key in network.outputs]

        seeds = [
            _weighted(rng.standard_normal(own.shape, np.float32))
            / (np.maximum(own, 1e-12) if _is_probability(own) else 1)
            for own in network.outputs_in(network.run(batch, {}))
        ]
        zeros = [np.zeros((own.sums_shape[0] * len(batch), *own.sums_shape[1:]), np.float32) for own in convolutions]
        gradients = network.gradients(disturbed, zeros, seeds)
        for own, gradient in zip(convolutions, gradients, strict=True):
            by_channel = gradient if own.channels_last else np.moveaxis(gradient, 1, -1)
            totals[own] += np.square(by_channel).reshape(-1, by_channel.shape[-1]).sum(axis=0)
    return totals


def output_errors(network: Network, trials: Mapping[Convolution, Hook], samples: Array) -> dict[Convolution, float]:
    """The outputs' mean squared change if that one convolution is replaced."""

    def finished(values: Values, first: int, hooks: Mapping[Convolution, Hook]) -> list[Array]:
        for step in range(first, len(network.steps)):
            network.advance(values, step, hooks)
        return _scores(network, values)

    errors = dict.fromkeys(trials, 0.0)
    for batch in in_batches(samples):
        values = network.run(batch, {}, 0)
        dense = finished(dict(values), 0, {})
        for step in range(len(network.steps)):
            for own in (own for own in trials if own.step == step):
                errors[own] += _squared_change(finished(dict(values), step, {own: trials[own]}), dense)
            network.advance(values, step, {})
    return errors


def joint_errors(network: Network, versions: Sequence[Mapping[Convolution, Hook]], samples: Array) -> Array:
    """For each version, the outputs' squared change if all of its convolutions are replaced."""
    errors = np.zeros(len(versions))
    for batch in in_batches(samples):
        dense = _scores(network, network.run(batch, {}))
        errors += [_squared_change(_scores(network, network.run(batch, hooks)), dense) for hooks in versions]
    return errors


def _scores(network: Network, values: Values) -> list[Array]:
    return [np.log(np.maximum(own, 1e-12)) if _is_probability(own) else own for own in network.outputs_in(values)]


def _squared_change(changed: Sequence[Array], dense: Sequence[Array]) -> float:
    pairs = zip(changed, dense, strict=True)
    return sum(float(np.square(_weighted(new - old), dtype=np.float64).sum()) for new, old in pairs)
