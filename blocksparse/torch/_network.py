"""Runs the nodes of a PyTorch model for calibration, or the whole model as one step if its trace does not hold."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ..graph import Convolution, Graph, Node, Opaque
from ..pruning._network import INPUT, Hook, Layer, Network
from ..pruning._samples import Array
from ..pruning._structures import tensors_in
from ._reader import as_array
from ._running import OneInput, as_tensor
from ._state import keeping_state


class _RecordingGradients(TorchFunctionMode):
    """Even inside a `forward` that is decorated with `torch.no_grad` or `torch.inference_mode`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.__array__):
            args = (args[0].detach(), *args[1:])
        if torch.is_grad_enabled() or "grad_enabled" in getattr(function, "__name__", ""):
            return function(*args, **kwargs or {})
        with torch.inference_mode(False), torch.enable_grad():
            return function(*args, **kwargs or {})


class TorchNetwork(Network):
    """Of a model within `evaluating`. `traced` is the whole model's trace, if the graph was read from one."""

    def __init__(self, model: nn.Module, graph: Graph, traced: fx.Graph | None, sample: Array) -> None:
        self._model = OneInput(model)
        if traced and len(inputs := traced.find_nodes(op="placeholder")) == 1:
            self._interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=traced)
            start = Opaque(inputs=(INPUT,), outputs=tuple(inputs))
            super().__init__(Graph([start, *graph.nodes], graph.outputs), graph.outputs)
            with keeping_state(model):
                want = list(self._model.outputs(sample).values())
            with keeping_state(model):  # a second run shows a graph that draws random numbers, or remembers the first
                if self._gives(want, sample) and self._gives(want, sample):
                    return
        super().__init__(Graph([Opaque(origin=model, inputs=(INPUT,), outputs=("outputs",))], ()), ["outputs"])

    def apply(self, node: Node, *inputs: Any) -> Sequence[Any]:
        if node.origin is None:
            return inputs
        if isinstance(node, Convolution):
            return [node.origin(*inputs)]
        if isinstance(node.origin, nn.Module):
            return self._run_whole(*inputs)
        # The dense and the pruned run may share a tensor, so neither may change it.
        step = node.origin
        if step.option("inplace", 9) or str(getattr(step.operation, "__name__", step.operation)).endswith("_"):
            inputs = tuple(own.clone() if isinstance(own, Tensor) else own for own in inputs)
        self._interpreter.env = dict(zip(node.inputs, inputs, strict=True))
        result = self._interpreter.run_node(step.node)
        self._interpreter.env = {}
        return [result]

    def _run_whole(self, images: Tensor) -> list[Any]:
        """Each run starts from the same caches and random state, so two differ only by their hooks."""
        if torch.is_grad_enabled() and images.is_floating_point():
            images = images.detach().requires_grad_()  # or a reentrant checkpoint passes no gradient on
        with keeping_state(self._model):
            # An output may be a buffer or a list that the model keeps, and which is about to be put back.
            outputs = tensors_in(self._model(images.clone()))
            return [{path: torch.as_tensor(own).clone() for path, own in outputs.items() if _is_numeric(own)}]

    def _gives(self, want: list[Array], sample: Array) -> bool:
        """A graph misses what a model does by changing a tensor in place and ignoring the result."""
        try:
            pairs = zip(self.outputs_in(self.run(sample, {})).values(), want, strict=True)
            return all(got.shape == own.shape and np.allclose(got, own, 1e-3, 1e-5, True) for got, own in pairs)
        except Exception:  # the graph runs a user's code, on values that it may not expect
            return False

    def assign(self, convolution: Layer, weights: Array, offsets: Array) -> None:
        module = convolution.node.origin
        module.weight.data.copy_(self._as_weight(convolution, weights))
        if module.bias is not None:
            module.bias.data.add_(as_tensor(offsets, module.bias))
        elif convolution.norm:
            mean = convolution.norm.origin.norm_vectors()["mean"]
            mean.data.sub_(as_tensor(offsets, mean))

    @contextmanager
    def intercepting(self, hooks: Mapping[Layer, Hook]) -> Iterator[None]:
        def forward(own: Layer, input: Tensor) -> Tensor:  # the stock name, which a caller may use
            sums, bias = hooks[own](input), own.node.origin.bias
            return sums if bias is None else sums + own.along_channels(bias.to(sums.dtype))

        for own in hooks:
            own.node.origin.forward = partial(forward, own)
        try:
            yield
        finally:
            for own in hooks:
                del own.node.origin.forward

    def hook(self, convolution: Layer, weights: Array, added: Any = None) -> Hook:
        module = convolution.node.origin
        weight = self._as_weight(convolution, weights)
        term = as_tensor(added, weight) if isinstance(added, np.ndarray) else added

        def convolve(images: Tensor) -> Tensor:
            # Under autocast, the images and the sums have another type than the weight.
            run = nn.functional.linear if isinstance(module, nn.Linear) else module._conv_forward
            sums = run(images.to(weight.dtype), weight, None)
            return sums if term is None else sums + term.to(sums)

        return convolve

    def _as_weight(self, convolution: Layer, weights: Array) -> Tensor:
        like = convolution.node.origin.weight
        return as_tensor(weights, like).view(-1, *convolution.kernel.channels).permute(2, 1, 0).reshape(like.shape)

    def tensor(self, array: Array) -> Tensor:
        return self._model.tensor(array)

    def array(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def gradients(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], arrays: list[Array], seeds: list[Array]
    ) -> list[Array] | None:
        has_failed, modes = False, list[Any]([_RecordingGradients(), nullcontext()])
        # A reentrant checkpoint refuses a backward pass that names its inputs. No weight gets a gradient even so,
        # since none requires one.
        for mode, names_inputs in itertools.product(modes, (True, False)):
            tensors = [self.tensor(array).requires_grad_() for array in arrays]
            try:
                with torch.enable_grad(), mode:
                    pairs = [pair for pair in zip(function(tensors), seeds, strict=True) if pair[0].requires_grad]
                outputs, given = [own for own, _ in pairs], [_within_range(seed, own) for own, seed in pairs]
                torch.autograd.backward(outputs, given, inputs=tensors if names_inputs else None)
            except RuntimeError:  # as from a change in place, which inference allows
                has_failed = True
                continue
            if pairs:
                return [self.array(torch.zeros_like(own) if own.grad is None else own.grad) for own in tensors]
        return None if has_failed else list(map(np.zeros_like, arrays))


def _within_range(array: Array, like: Tensor) -> Tensor:
    most = torch.finfo(like.dtype).max / 2  # which matters in float16
    return as_tensor(array, like).clamp(-most, most)


def _is_numeric(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) or np.asarray(tensor).dtype.kind in "biuf"
