"""The peers in PyTorch, on any device. Needs no TensorFlow."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .arrangements import Arrangement, Part, arrange, as_runs
from .problem import Array, Call, Problem

Tensor = Any


def configure(threads: int) -> dict[str, str]:
    torch.set_num_threads(threads)
    return {"torch": str(torch.__version__)}


def build(problem: Problem, name: str, device: str = "cpu") -> dict[str, Call]:
    """The passes of the arrangement called `name`. On a GPU they are asynchronous, so the timer must wait for them."""
    peer = Peer(problem, arrange(problem)[name], device)
    return {"forward": Call(peer.forward, peer.read), "step": Call(peer.step, peer.read)}


class Peer:
    """Tensors have PyTorch's axis order throughout, and the problem's layout in memory.

    Two changes of view, made before any timing, spare PyTorch a copy:
    - 1-D images get a height of 1, because only 2-D and 3-D convolutions read channels last in place.
    - PyTorch pads both sides alike. Where "same" pads one more behind, the data is mirrored: the extra padding is
      then in front, and the stride never reaches its twin behind.
    """

    def __init__(self, problem: Problem, arrangement: Arrangement, device: str) -> None:
        layer = problem.layer
        self.problem, self.arrangement, self.device = problem, arrangement, device
        self.parts, self.input_counts = arrangement.parts, arrangement.input_counts
        self.mirrored = tuple(axis for axis, (before, after) in enumerate(layer.padding, 2) if before != after)
        if self.mirrored and layer.stride == 1:
            raise NotImplementedError("PyTorch cannot pad an even filter at stride 1 without a copy")
        channels_last = torch.channels_last_3d if layer.rank == 3 else torch.channels_last
        self.format = torch.contiguous_format if problem.channels_first else channels_last
        self.inner_first = problem.channels_first and not arrangement.transpose
        self.inner_format = torch.contiguous_format if self.inner_first else channels_last
        self.x, self.dy = self._image(problem.x).requires_grad_(), self._image(problem.dy)
        self.weights = [self._weight(part).requires_grad_() for part in self.parts]
        self.gathers = [self._gather(selection) for selection in arrangement.selections]

        def axes(values: Sequence[int], height: int) -> list[int]:
            return [height] * (layer.rank == 1) + list(values)

        self.options = {
            "stride": axes([layer.stride] * layer.rank, 1),
            "dilation": axes([layer.dilation] * layer.rank, 1),
            "padding": axes([after for _, after in layer.padding], 0),
        }
        if layer.transposed:
            self.options["output_padding"] = axes([after - before for before, after in layer.padding], 0)
        self.convolve = getattr(torch, f"conv{'_transpose' * layer.transposed}{max(layer.rank, 2)}d")

    def on(self, x: Tensor, dy: Tensor) -> "Peer":
        """The same weights on copies of other channels-last images, of any batch size."""
        other = copy.copy(self)
        other.x, other.dy = (self._lay_out(image.movedim(-1, 1), self.format) for image in (x, dy))
        other.x.requires_grad_()
        return other

    def forward(self) -> list[Tensor]:
        with torch.no_grad():
            return [self._apply()]

    def step(self) -> list[Tensor]:
        y = self._apply()
        dx, *dweights = torch.autograd.grad(y, [self.x, *self.weights], self.dy)
        return [y, dx.contiguous(memory_format=self.format), *dweights]

    def read(self, results: list[Tensor]) -> list[Array]:
        images = [self.read_image(image).float().cpu().numpy() for image in results[:2]]
        return [*images, self.read_kernel(results[2:])] if results[2:] else images

    def read_image(self, image: Tensor) -> Tensor:
        """Channels last, and still on the device."""
        return self._restore(image).movedim(1, -1)

    def read_kernel(self, weights: list[Tensor]) -> Array:
        arrays = [self._restore(weight).float().cpu().numpy() for weight in weights]
        kernels = [self._kernel(part, array) for part, array in zip(self.parts, arrays, strict=True)]
        return self.problem.inside_blocks(self.arrangement.paste(kernels, self.x.shape[1]))

    def _restore(self, tensor: Tensor) -> Tensor:
        return (tensor.squeeze(2) if self.problem.layer.rank == 1 else tensor).detach().flip(self.mirrored)

    def _apply(self) -> Tensor:
        x = self.x.contiguous(memory_format=self.inner_format)
        inputs = [gather(x) for gather in self.gathers]
        if self.arrangement.gather_once:
            inputs = inputs[0].split(self.input_counts, 1)
        pieces = [
            self.convolve(own, weight, groups=part.groups, **self.options)
            for part, own, weight in zip(self.parts, inputs, self.weights, strict=True)
        ]
        return (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).contiguous(memory_format=self.format)

    def _gather(self, selection: Array) -> Callable[[Tensor], Tensor]:
        channels = self.x.shape[1]
        if (gather := as_runs(selection, channels)) is None:
            return lambda x: x
        run, indices = gather[0], torch.as_tensor(gather[1], device=self.device)
        image_size = self.x.shape[2:]
        if self.inner_first:
            return lambda x: x.view(len(x), channels // run, -1).index_select(1, indices).view(len(x), -1, *image_size)
        # Selecting single channels has a fast path for matrices.
        runs = (-1, channels // run, run) if run > 1 else (-1, channels)
        shape = (-1, *image_size, len(selection))
        return lambda x: x.movedim(1, -1).view(runs).index_select(1, indices).view(shape).movedim(-1, 1)

    def _image(self, array: Array) -> Tensor:
        return self._tensor(np.moveaxis(array, -1, 1), self.format)

    def _weight(self, part: Part) -> Tensor:
        weight = np.moveaxis(part.cut(self.problem.kernel), (-1, -2), (0, 1))
        if self.problem.layer.transposed:
            weight = _transpose_groups(weight, part.groups)
        return self._tensor(weight, self.inner_format)

    def _kernel(self, part: Part, weight: Array) -> Array:
        if self.problem.layer.transposed:
            weight = _transpose_groups(weight, part.groups)
        return np.moveaxis(weight, (0, 1), (-1, -2))

    def _tensor(self, array: Array, memory_format: Any) -> Tensor:
        return self._lay_out(torch.from_numpy(array.copy()), memory_format)

    def _lay_out(self, tensor: Tensor, memory_format: Any) -> Tensor:
        tensor = tensor.flip(self.mirrored)
        if self.problem.layer.rank == 1:
            tensor = tensor.unsqueeze(2)
        # Unlike `contiguous`, `to` also sets the strides of axes of size 1, by which PyTorch recognises the format.
        return tensor.to(self.device, getattr(torch, self.problem.dtype), copy=True, memory_format=memory_format)


def _transpose_groups(weight: Array, groups: int) -> Array:
    """Exchanges the first two axes within each group."""
    return np.concatenate([share.swapaxes(0, 1) for share in np.split(weight, groups)])
