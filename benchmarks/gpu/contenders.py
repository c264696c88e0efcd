"""The core and the PyTorch peers, each as work over all of a case's sets of images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from blocksparse.core import BoundPass, CorePlan, CudaTrial, cuda_device, last_cuda_choice, last_cuda_trials

from ..arrangements import Arrangement
from ..torch_peers import Peer
from .case import Case
from .device import Tensor
from .work import core_call, plan_of


class Work(NamedTuple):
    """`run` queues a call on each set and returns each one's tensors. `read` lays out one set's like the answer."""

    run: Callable[[], list[list[Tensor]]]
    read: Callable[[list[Tensor]], dict[str, Tensor]]


class Ours:
    def __init__(self, case: Case) -> None:
        self._case, layer = case, case.layer
        self._plan = CorePlan(plan_of(layer))
        self._choices: dict[str, str] = {}
        self.trials: dict[str, list[CudaTrial]] = {}  # for each result
        pairs = self._plan.plan.channel_map.pair_channels()
        self._pairs = pairs[::-1] if layer.transposed else pairs
        # Blocks that hold the same pair share its weight.
        weights = case.problem.kernel[..., *self._pairs] / layer.links[self._pairs]
        self._kernel = case.device.empty([weights.size], case.dtype)
        self._kernel.copy_(torch.from_numpy(np.moveaxis(weights, -1, 0).flatten()))

    def choice_for(self, result: str) -> str:
        """The one that last ran, or before that the cost model's. Raises where a forced kernel cannot run."""
        case = self._case
        if result in self._choices:
            return self._choices[result]
        name = core_call(case.layer, result)[0]
        return self._plan.explain_cuda(name, batch=case.batch, dtype=case.dtype, device=cuda_device()).text

    def work(self, results: Sequence[str]) -> Work:
        sets = [[self._bind(result, images._asdict()) for result in results] for images in self._case.sets]

        def run() -> list[list[Tensor]]:
            for calls in sets:
                for result, (call, _) in zip(results, calls, strict=True):
                    call()
                    self._choices[result] = last_cuda_choice()
                    self.trials.setdefault(result, []).extend(last_cuda_trials())
            return [[out for _, out in calls] for calls in sets]

        def read(tensors: list[Tensor]) -> dict[str, Tensor]:
            named = zip(results, tensors, strict=True)
            return {name: self._inside_blocks(tensor) if name == "dkernel" else tensor for name, tensor in named}

        return Work(run, read)

    def _bind(self, result: str, images: dict[str, Tensor]) -> tuple[BoundPass, Tensor]:
        case, device = self._case, self._case.device
        name, *inputs = core_call(case.layer, result)
        arrays = [device.for_core(self._kernel if own == "kernel" else images[own]) for own in inputs]
        out = device.empty(self._plan.shapes(name, case.batch)[2], case.dtype)
        return self._plan.bind(name, *arrays, out=device.for_core(out), stream=device.stream.cuda_stream), out

    def _inside_blocks(self, flat: Tensor) -> Tensor:
        """Each block that holds a pair has that pair's whole gradient, so their mean is taken."""
        layer = self._case.layer
        _, places, counts = np.unique(
            np.ravel_multi_index(self._pairs, layer.links.shape), return_inverse=True, return_counts=True
        )
        by_pair = flat.double().cpu().numpy().reshape(len(places), *layer.filter_size)
        sums = np.zeros((len(counts), *layer.filter_size))
        np.add.at(sums, places, by_pair)
        return torch.from_numpy(np.moveaxis(sums, 0, -1) / counts)


class Theirs:
    def __init__(self, case: Case, arrangement: Arrangement) -> None:
        peer = Peer(case.problem, arrangement, case.device.place)
        self._peers = [peer.on(*images) for images in case.sets]

    def work(self, pass_name: str) -> Work:
        first = self._peers[0]

        def read(tensors: list[Tensor]) -> dict[str, Tensor]:
            results = {name: first.read_image(image) for name, image in zip(("y", "dx"), tensors, strict=False)}
            return results | ({"dkernel": torch.from_numpy(first.read_kernel(tensors[2:]))} if tensors[2:] else {})

        return Work(lambda: [getattr(peer, pass_name)() for peer in self._peers], read)
