"""A PyTorch model as calibration sees it: the nodes of its `torch.fx` graph, or one step if it cannot be traced."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ..pruning import Kernel
from ..pruning._network import INPUT, Convolution, Hook, Network, Step, Tail
from ..pruning._observations import Patches
from ..pruning._outputs import Outputs
from ..pruning._samples import Array
from ..pruning._structures import floats_in, tensors_in
from ._state import keeping_state

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


class OneInput(nn.Module):
    """Calls a model with one tensor, and leaves its other arguments to their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        first = next(iter(inspect.signature(model.forward).parameters.values()), None)
        self.input_name = first.name if first else None
        self._keyword = first.name if first and first.kind is first.KEYWORD_ONLY else None
        weights = [own for own in model.parameters() if own.is_floating_point()]
        like = next((own for own in weights if own.ndim > 1), weights[0] if weights else torch.empty(0))
        self._like = like.new_empty(0)

    def forward(self, images: Tensor) -> Any:
        return self.model(**{self._keyword: images}) if self._keyword else self.model(images)

    def tensor(self, array: Array) -> Tensor:
        return as_tensor(array, self._like)

    def outputs(self, batch: Array) -> Outputs:
        return {path: as_array(own) for path, own in floats_in(self(self.tensor(batch))).items()}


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
    """Of a model within `evaluating`."""

    def __init__(self, model: nn.Module, kernels: Mapping[nn.Module, Kernel], sample: Array) -> None:
        self._model = OneInput(model)
        self._norms: dict[nn.Module, nn.Module] = {}
        self._nodes: dict[nn.Module, list[fx.Node]] = {}
        with keeping_state(model):
            want = list(self._model.outputs(sample).values())
        with keeping_state(model):
            is_traced = self._trace()
        with keeping_state(model):  # a second run shows a graph that draws random numbers, or remembers the first
            is_traced = is_traced and self._gives(want, sample) and self._gives(want, sample)
        if not is_traced:
            self._nodes = {}
            super().__init__([Step(self._run_whole, [INPUT], ["outputs"])], ["outputs"])
        self.modules = {self._describe(module, kernel): module for module, kernel in kernels.items()}

    def _run_whole(self, images: Tensor) -> list[Any]:
        """Each run starts from the same caches and random state, so two differ only by their hooks."""
        if torch.is_grad_enabled() and images.is_floating_point():
            images = images.detach().requires_grad_()  # or a reentrant checkpoint passes no gradient on
        with keeping_state(self._model):
            # An output may be a buffer or a list that the model keeps, and which is about to be put back.
            outputs = tensors_in(self._model(images.clone()))
            return [{path: torch.as_tensor(own).clone() for path, own in outputs.items() if _is_numeric(own)}]

    def _trace(self) -> bool:
        try:
            self._traced = fx.symbolic_trace(self._model)
        except Exception:  # a user's forward can raise anything on a symbolic tensor
            return False
        self._interpreter = fx.Interpreter(self._traced, garbage_collect_values=False)
        start, *nodes, end = self._traced.graph.nodes
        self._key_of: Callable[[Any], Any] = lambda node: INPUT if node is start else node
        for node in (node for node in nodes if node.op == "call_module"):
            self._nodes.setdefault(self._traced.get_submodule(node.target), []).append(node)
        steps = [
            Step(partial(self._run, node), list(map(self._key_of, node.all_input_nodes)), [node]) for node in nodes
        ]
        outputs: list[fx.Node] = []
        fx.map_arg(end.args, outputs.append)
        super().__init__(steps, list(map(self._key_of, outputs)))
        return True

    def _gives(self, want: list[Array], sample: Array) -> bool:
        """A graph misses what a model does by changing a tensor in place and ignoring the result."""
        try:
            pairs = zip(self.outputs_in(self.run(sample, {})).values(), want, strict=True)
            return all(got.shape == own.shape and np.allclose(got, own, 1e-3, 1e-5, True) for got, own in pairs)
        except Exception:  # the graph runs a user's code, on values that it may not expect
            return False

    def _run(self, node: fx.Node, *inputs: Any) -> list[Any]:
        # The dense and the pruned run may share a tensor, so neither may change it.
        changes_input = getattr(self._operation(node, of_kind=False), "inplace", False) or node.kwargs.get("inplace")
        if changes_input or str(getattr(node.target, "__name__", node.target)).endswith("_"):
            inputs = tuple(own.clone() if isinstance(own, Tensor) else own for own in inputs)
        self._interpreter.env = dict(zip(node.all_input_nodes, inputs, strict=True))
        result = self._interpreter.run_node(node)
        self._interpreter.env = {}
        return [result]

    def _operation(self, node: fx.Node | None, of_kind: bool = True) -> Any:
        if node is None or node.op != "call_module":
            return node and node.target
        module = self._traced.get_submodule(node.target)
        return type(module) if of_kind else module

    def _describe(self, module: nn.Module, kernel: Kernel) -> Convolution:
        padding = {"same": None, "valid": (0,) * len(module.stride)}.get(module.padding, module.padding)
        tail, patches = self._tail(module), Patches(module.kernel_size, module.stride, module.dilation, padding)
        return Convolution(kernel, patches, False, tail, module.bias is not None or module in self._norms)

    def _tail(self, module: nn.Module) -> Tail:
        def reader_of(node: fx.Node) -> Any:
            """Past the modules that do nothing in evaluation."""
            reader = next(iter(node.users)) if len(node.users) == 1 else None
            return reader_of(reader) if self._operation(reader) in (nn.Identity, nn.Dropout) else (node, reader)

        gains = np.ones(module.out_channels, np.float32)
        if module not in self._nodes:
            return Tail(gains)
        node, reader = reader_of(self._nodes[module][0])
        norm = self._operation(reader, of_kind=False)
        if type(norm) in _NORMS and norm.running_mean is not None and len(self._nodes[norm]) == 1:
            self._norms[module], (node, reader) = norm, reader_of(reader)
            gains = (self.array(norm.weight) if norm.affine else 1) / np.sqrt(self.array(norm.running_var) + norm.eps)
        if self._operation(reader) in _ADDS and len(reader.all_input_nodes) == 2 and not reader.kwargs:
            return Tail(gains, self._key_of(next(own for own in reader.all_input_nodes if own is not node)))
        return Tail(gains)

    def assign(self, convolution: Convolution, weights: Array, offsets: Array) -> None:
        module = self.modules[convolution]
        module.weight.copy_(self._as_weight(module, weights))
        if module.bias is not None:
            module.bias += as_tensor(offsets, module.bias)
        elif module in self._norms:
            self._norms[module].running_mean -= as_tensor(offsets, self._norms[module].running_mean)

    @contextmanager
    def intercepting(self, hooks: Mapping[Convolution, Hook]) -> Iterator[None]:
        def forward(own: Convolution, input: Tensor) -> Tensor:  # the stock name, which a caller may use
            sums, bias = hooks[own](input), self.modules[own].bias
            return sums if bias is None else sums + bias.to(sums.dtype).view(-1, *[1] * len(own.patches.size))

        for own in hooks:
            self.modules[own].forward = partial(forward, own)
        try:
            yield
        finally:
            for own in hooks:
                del self.modules[own].forward

    def hook(self, convolution: Convolution, weights: Array, added: Any = None) -> Hook:
        module = self.modules[convolution]
        weight = self._as_weight(module, weights)
        term = as_tensor(added, weight) if isinstance(added, np.ndarray) else added

        def convolve(images: Tensor) -> Tensor:
            # Under autocast, the images and the sums have another type than the weight.
            sums = module._conv_forward(images.to(weight.dtype), weight, None)
            return sums if term is None else sums + term.to(sums)

        return convolve

    def _as_weight(self, module: nn.Module, weights: Array) -> Tensor:
        by_tap = as_tensor(weights, module.weight).view(-1, module.in_channels, module.out_channels)
        return by_tap.permute(2, 1, 0).reshape(module.weight.shape)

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


def as_tensor(array: Array, like: Tensor) -> Tensor:
    tensor = torch.tensor(np.asarray(array, order="C"), device=like.device)
    return tensor.to(like.dtype) if tensor.is_floating_point() else tensor


def as_array(tensor: Tensor) -> Array:
    """A copy, since a model may write its next outputs into the same tensor."""
    return np.asarray(torch.as_tensor(tensor).detach().to("cpu", torch.float32, copy=True))
