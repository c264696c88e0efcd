"""Rounds a network to 8 bits: which tensors, within what range, and its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..graph import Convolution, Graph, Kernel, Node, Tensor
from ..graph._chains import followers, residual_of
from ._matrices import factored
from ._samples import Array
from ._tiles import Mask

# x86 processors without VNNI add two products in 16 bits, and most runtimes let that saturate. Two weights of this size
# cannot, so a model has the same accuracy everywhere. Our own kernels are exact anyway, but faster on small weights.
_LARGEST_WEIGHT = 64
_LARGEST_DEPTHWISE_WEIGHT = 127  # whose products are not added in pairs
_STEPS = 255
_CLIPS = 2 ** (-np.arange(25) / 8)  # the bounds that are tried, as shares of the extreme value
_PANEL = 128  # inputs whose errors are handed on in one product


class Range(NamedTuple):
    """An unsigned byte `q` stands for `(q - zero_point) * scale`."""

    scale: np.float32
    zero_point: int

    @classmethod
    def of(cls, batches: Sequence[Array]) -> "Range":
        """With the least squared error. A narrower one clips a few outliers, and has finer steps for all the rest."""
        (lows, below), (highs, above) = (_clipping(batches, sign) for sign in (-1, 1))
        scales = (lows[:, None] + highs) / _STEPS
        rounded = sum(np.count_nonzero(own != 0) for own in batches)  # a zero is exact
        low, high = np.unravel_index((below[:, None] + above + rounded * scales**2 / 12).argmin(), scales.shape)
        scale = np.float32(scales[low, high] if scales[low, high] > 1e-20 else 1)
        return cls(scale, round(float(lows[low] / scale)))

    def __call__(self, values: Array) -> Array:
        steps = np.rint(values / self.scale)
        steps.clip(-self.zero_point, _STEPS - self.zero_point, out=steps)
        steps *= self.scale
        return np.asarray(steps)


def _clipping(batches: Sequence[Array], sign: int) -> tuple[Array, Array]:
    """Bounds on one side of zero, and the squared error of clipping at each."""
    extreme = max(sign * float(own.max(initial=0) if sign > 0 else own.min(initial=0)) for own in batches)
    if not 0 < extreme < np.inf:
        return np.zeros(1), np.zeros(1)
    least, bins = extreme * _CLIPS[-1], 1024
    tails = (own[own > least] if sign > 0 else own[own < -least] for own in batches)
    counts = sum(np.bincount(np.rint(own * (sign * bins / extreme)).astype(int), minlength=bins + 1) for own in tails)
    return extreme * _CLIPS, extreme**2 * (np.arange(bins + 1) / bins - _CLIPS[:, None]).clip(0) ** 2 @ counts


@dataclass(frozen=True, eq=False, kw_only=True)
class Rounding(Node):
    """Of a tensor to 8 bits. Without a range it changes nothing, and the layers that read it stay in floats."""

    range: Range | None = None


class RoundedKernel(Kernel):
    """Each weight is a whole number of its output's `steps`."""

    def __init__(self, like: Kernel, weights: Array, steps: Array) -> None:
        super().__init__(weights.reshape(like.taps, -1, like.channels[1]), like.groups, like.name)
        self.steps = steps


def place_roundings(graph: Graph) -> Graph:
    """In front of each layer, and of each residual that a convolution of images can add as it stores its result.

    Such a convolution's result is stored once, so all its readers get the rounded one. Any other tensor stays exact for
    its other readers, as a transformer's residual stream must.
    """
    layers = [own for own in graph.convolutions if own.kernel and not own.is_transposed]
    readers: dict[Tensor, set[Node]] = {}
    stored, adds = set[Tensor](), set[Node]()
    for own in reversed(layers):
        readers.setdefault(own.inputs[0], set()).add(own)
        if not own.channels_last:
            after = followers(graph, own, adds)
            stored.add([own, *after.values()][-1].outputs[0])
            if "add" in after:
                adds.add(after["add"])
                readers.setdefault(residual_of(own, after), set()).add(after["add"])
    nodes, placed = list[Node](), dict[Tensor, Rounding]()
    for node in graph.nodes:
        rounded = [key for key in node.inputs if key in readers and (key in stored or node in readers[key])]
        for key in rounded:
            if key not in placed:
                placed[key] = Rounding(inputs=(key,), outputs=((key, "rounded"),))
                nodes.append(placed[key])
        inputs = tuple(placed[key].outputs[0] if key in rounded else key for key in node.inputs)
        nodes.append(replace(node, inputs=inputs))
    return Graph(nodes, graph.outputs)


def range_of(graph: Graph, own: Convolution) -> Range | None:
    """Of a layer's inputs, if it is in int8."""
    return before.range if isinstance(before := graph.writer(own.inputs[0]), Rounding) else None


def steps_of(weights: Array, is_depthwise: bool = False) -> Array:
    steps = np.abs(weights).max(axis=0) / (_LARGEST_DEPTHWISE_WEIGHT if is_depthwise else _LARGEST_WEIGHT)
    return np.where(steps > 1e-20, steps, 1).astype(np.float32)


def round_to_nearest(kernel: Kernel) -> RoundedKernel:
    weights = kernel.matrix()
    steps = steps_of(weights, kernel.channels == (kernel.groups, kernel.groups) and kernel.groups > 1)
    return RoundedKernel(kernel, np.rint(weights / steps) * steps, steps)


def round_together(weights: Array, is_kept: Mask, gram: Array, scales: Array) -> tuple[Array, Array]:
    """Rounds one input's weights at a time, and lets those still to come make up for the error. Also gives the steps.

    `gram` is that of the inputs over their `scales`. If that of the inputs themselves is `L @ L.T`, the outputs' error
    is the norm of `L.T @ errors`. Its last row depends on the last input alone, and each row above brings in one more,
    whose weights can cancel that row up to half a step.
    """
    steps, factor = steps_of(weights), factored(gram)[0] * scales
    shares = np.ascontiguousarray((factor / factor.diagonal()).T)
    exact, bounds = weights / steps, np.float32(_LARGEST_WEIGHT) * is_kept
    errors = np.zeros_like(exact)
    for end in range(len(exact), 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = exact[start:end] - shares[start:end, end:] @ errors[end:]
        for row in reversed(range(start, end)):
            whole = np.rint(wanted[row - start] - shares[row, row + 1 : end] @ errors[row + 1 : end])
            errors[row] = np.minimum(np.maximum(whole, -bounds[row]), bounds[row]) - exact[row]
    return np.rint(exact + errors) * steps, steps
