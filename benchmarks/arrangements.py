"""The ways to express a channel map as stock convolutions. Needs no framework."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from .problem import Array, Problem


@dataclass(frozen=True)
class Part:
    """One stock convolution. Row g of `inputs` feeds the g-th equal share of `outputs`."""

    inputs: Array
    outputs: range

    @property
    def groups(self) -> int:
        return len(self.inputs)

    def shares(self) -> Iterator[tuple[Array, slice]]:
        """Each group's inputs and outputs."""
        width = len(self.outputs) // self.groups
        for inputs, first in zip(self.inputs, self.outputs[::width], strict=True):
            yield inputs, slice(first, first + width)

    def cut(self, kernel: Array) -> Array:
        """This part's weights, `(*filter_size, inputs of a group, outputs)`, out of a dense kernel."""
        return np.concatenate([kernel[..., outputs].take(inputs, -2) for inputs, outputs in self.shares()], axis=-1)


@dataclass(frozen=True)
class Arrangement:
    """Convolutions whose outputs are concatenated.

    With `gather_once`, one gather collects the inputs of all parts and is then split among them. With `transpose`, a
    channels-first input is turned to channels last for the work, and the output turned back.
    """

    parts: list[Part]
    gather_once: bool = False
    transpose: bool = False

    @property
    def selections(self) -> list[Array]:
        """The input channels that each gather collects."""
        each = [part.inputs.ravel() for part in self.parts]
        return [np.concatenate(each)] if self.gather_once else each

    @property
    def input_counts(self) -> list[int]:
        return [part.inputs.size for part in self.parts]

    def paste(self, kernels: Sequence[Array], in_channels: int) -> Array:
        """The dense kernel that `Part.cut` would cut into `kernels`."""
        dense = np.zeros((*kernels[0].shape[:-2], in_channels, self.parts[-1].outputs.stop), np.float32)
        for part, kernel in zip(self.parts, kernels, strict=True):
            for (inputs, outputs), share in zip(part.shares(), np.split(kernel, part.groups, axis=-1), strict=True):
                dense[..., inputs, outputs] = share
        return dense


def as_runs(selection: Array, channels: int) -> tuple[int, Array] | None:
    """The longest run of neighbouring channels that a gather can copy as one, and the indices of the runs to copy.

    None if the input serves as it is.
    """
    if np.array_equal(selection, np.arange(channels)):
        return None
    starts = np.flatnonzero(np.diff(selection, prepend=-1) != 1)
    run = math.gcd(channels, len(selection), *starts.tolist(), *selection[starts].tolist())
    return run, selection[::run] // run


def arrange(problem: Problem) -> dict[str, Arrangement]:
    """The arrangements that suit a problem, by name.

    dense:     one convolution with zeros outside the blocks.
    grouped:   one grouped convolution, after one gather if the groups' inputs are not already in order.
    gathered:  one gather and one convolution for each run of outputs that read the same inputs.
    split:     the same convolutions after one gather for all, which makes the input gradient cheaper.

    For channels first, each also comes with "+transpose", because both frameworks are often faster in channels last.
    """
    linked = problem.layer.links > 0
    in_channels, out_channels = linked.shape
    edges = [0, *(np.flatnonzero((linked[:, 1:] != linked[:, :-1]).any(axis=0)) + 1).tolist(), out_channels]
    arrangements = {"dense": Arrangement([Part(np.arange(in_channels)[None], range(out_channels))])}

    # Groups must be equal, so a short one is filled up with inputs whose weights are zero.
    rows, longest = linked[:, :: math.gcd(*edges)].T, int(linked.sum(axis=0).max())
    if longest < in_channels:
        inputs = np.sort(np.argsort(~rows, axis=1, kind="stable")[:, :longest], axis=1)
        arrangements["grouped"] = Arrangement([Part(inputs, range(out_channels))])

    if len(edges) > 2:
        parts = [Part(np.flatnonzero(linked[:, first])[None], range(first, stop)) for first, stop in pairwise(edges)]
        arrangements |= {"gathered": Arrangement(parts), "split": Arrangement(parts, gather_once=True)}

    if problem.channels_first:
        arrangements |= {f"{name}+transpose": replace(plain, transpose=True) for name, plain in arrangements.items()}
    return arrangements
