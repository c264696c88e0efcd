"""What a user who cares for speed does to a network before handing it to a peer."""

import numpy as np

from .case import Step


def folded(steps: list[Step]) -> list[Step]:
    """Each batch norm becomes part of the convolution before it."""
    kept: dict[str, Step] = {}
    for step in steps:
        if step.kind == "batch norm":
            convolution = kept.pop(step.inputs[0])
            (kernel, *bias), (gamma, beta, mean, variance) = convolution.weights, step.weights
            gain = gamma / np.sqrt(variance + step.options["epsilon"])
            weights = [kernel * gain[:, None, None, None], (sum(bias) - mean) * gain + beta]
            step = convolution._replace(name=step.name, weights=weights)
        kept[step.name] = step
    return list(kept.values())


def with_padding_taken_in(steps: list[Step]) -> list[Step]:
    """By the convolution or the pooling after it. In these networks a pooling reads a ReLU, so zeros never win."""
    kept: dict[str, Step] = {}
    for step in steps:
        if (before := kept.get(step.inputs[0])) and before.kind == "pad":
            step = step._replace(inputs=kept.pop(before.name).inputs, options=step.options | before.options)
        kept[step.name] = step
    return list(kept.values())
