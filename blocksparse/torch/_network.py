"""A PyTorch model as calibration sees it: the nodes of its `torch.fx` graph, or one step if it cannot be traced."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from ..pruning import Kernel
from ..pruning._network import INPUT, Convolution, Hook, Network, Step, Tail
from ..pruning._observations import Patches
from ..pruning._samples import Array

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


class TorchNetwork(Network):
    """Of a model in evaluation mode, while gradients are off."""

    def __init__(self, model: nn.Module, kernels: Mapping[nn.Module, Kernel], sample: Array) -> None:
        self._weight = next(model.parameters())
        self._norms: dict[nn.Module, nn.Module] = {}
        self._nodes: dict[nn.Module, list[fx.Node]] = {}
        want = tree_leaves(model(self.tensor(sample)))
        if not (self._trace(model) and self._gives(want, sample)):
            self._nodes = {}
            outputs = list(range(len(want)))
            super().__init__([Step(lambda images: tree_leaves(model(images.clone())), [INPUT], outputs)], outputs)
        self.modules = {self._describe(module, kernel): module for module, kernel in kernels.items()}

    def _trace(self, model: nn.Module) -> bool:
        try:
            self._traced = fx.symbolic_trace(nn.Sequential(model))  # so that only one argument is symbolic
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
        super().__init__(steps, list(map(self._key_of, tree_leaves(end.args))))
        return True

    def _gives(self, want: list[Tensor], sample: Array) -> bool:
        """A graph misses what a model does by changing a tensor in place and ignoring the result."""
        try:
            values = self.run(sample, {})
            return all(
                torch.allclose(values[key], own, 1e-3, 1e-5, True) for key, own in zip(self.outputs, want, strict=True)
            )
        except (KeyError, TypeError, ValueError, RuntimeError):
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
            module.bias += self.tensor(offsets)
        elif module in self._norms:
            self._norms[module].running_mean -= self.tensor(offsets)

    @contextmanager
    def intercepting(self, hooks: Mapping[Convolution, Hook]) -> Iterator[None]:
        def forward(own: Convolution, images: Tensor) -> Tensor:
            bias = self.modules[own].bias
            return hooks[own](images) if bias is None else hooks[own](images) + bias.view(-1, *[1] * (images.ndim - 2))

        for own in hooks:
            self.modules[own].forward = partial(forward, own)
        try:
            yield
        finally:
            for own in hooks:
                del self.modules[own].forward

    def hook(self, convolution: Convolution, weights: Array, added: Any = None) -> Hook:
        module = self.modules[convolution]
        weight, term = self._as_weight(module, weights), self.tensor(added) if isinstance(added, np.ndarray) else added
        return lambda images: module._conv_forward(images, weight, None) + (0 if term is None else term)

    def _as_weight(self, module: nn.Module, weights: Array) -> Tensor:
        by_tap = self.tensor(weights).view(-1, module.in_channels, module.out_channels)
        return by_tap.permute(2, 1, 0).reshape(module.weight.shape)

    def tensor(self, array: Array) -> Tensor:
        return as_tensor(array, self._weight)

    def array(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def gradients(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], arrays: list[Array], seeds: list[Array]
    ) -> list[Array]:
        tensors = [self.tensor(array).requires_grad_() for array in arrays]
        with torch.enable_grad():
            total = sum(
                (output * self.tensor(seed)).sum() for output, seed in zip(function(tensors), seeds, strict=True)
            )
            return list(map(self.array, torch.autograd.grad(total, tensors, materialize_grads=True)))


def as_tensor(array: Array, like: Tensor) -> Tensor:
    tensor = torch.tensor(np.ascontiguousarray(array), device=like.device)
    return tensor.to(like.dtype) if tensor.is_floating_point() else tensor


def as_array(tensor: Tensor) -> Array:
    return np.asarray(torch.as_tensor(tensor).detach().float().cpu())
