"""A module's inference as a function in which each chain is one call of our kernels, on channels-last images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from ..core._epilogue import Epilogue
from ..graph import Activation, Convolution, channels_last_tensors, match_chains, takes_any_layout
from . import _functional, _ops
from ._formats import in_format, stock_is_channels_last
from ._reader import read_convolution, read_graph
from ._runner import runner_of
from ._tracing import trace
from ._twins import is_our_class


def make_program(module: nn.Module) -> Callable[..., Any] | None:
    """It takes the module and then its tensors, and reads all weights as it runs. None if it cannot be traced."""
    if (traced := trace(module)) is None:
        return None
    layers = {own: read_convolution(own, skipped=None) for own in module.modules() if is_our_class(own)}
    graph = match_chains(read_graph([(module, traced)], {own: node for own, node in layers.items() if node.room}))
    moved, is_stock_last = channels_last_tensors(graph), None
    readers = {node.outputs[0] for node in graph.nodes if node.outputs and takes_any_layout(node)}
    for own in (own for own in graph.convolutions if own.outputs):
        chain, end = _Chain(own), own.outputs[0]
        with traced.inserting_before(end):
            if is_stock_last is None and end in moved:
                is_stock_last = traced.call_function(_function(chain.is_stock_last), own.inputs[:1])
            norm = own.taken.get("batch norm")
            vectors = {name: traced.get_attr(path) for name, path in (norm.origin.norm_paths() if norm else {}).items()}
        # The last node of the chain stays, since later ones refer to it.
        inner = [node for node in _nodes_of(own, end) if node is not end]
        end.op, end.target, end.args, end.kwargs = "call_function", _function(chain), own.inputs, vectors
        for node in inner:
            traced.erase_node(node)
    for tensor in moved:
        if others := [reader for reader in tensor.users if reader not in readers]:
            with traced.inserting_before(min(others)):
                restored = traced.call_function(_restored, (tensor, is_stock_last))
            for reader in others:
                reader.replace_input_with(tensor, restored)
    code = traced.python_code("self")
    exec(code.src, scope := dict(code.globals))  # as a GraphModule would, but that keeps its own attributes
    forward: Callable[..., Any] = scope["forward"]
    return forward


def _nodes_of(own: Convolution, end: Any) -> list[fx.Node]:
    """From the last to the first."""
    steps = [step for role, step in own.taken.items() if role != "padding"]
    call = end if not steps else next(node for node in steps[0].inputs if node not in own.inputs[1:])
    before = [own.taken["padding"].outputs[0]] if "padding" in own.taken else []
    return [*(step.outputs[0] for step in reversed(steps)), call, *before]


def _function(call: Callable[..., Any]) -> Callable[..., Any]:
    """Generated code takes only plain functions."""

    def run(*arguments: Any, **options: Any) -> Any:
        return call(*arguments, **options)

    return run


def _restored(value: Any, is_stock_last: bool) -> Any:
    """In the memory format that stock modules would have given, on which a `view` may rely."""
    return value.contiguous() if isinstance(value, Tensor) and value.dim() > 3 and not is_stock_last else value


class _Chain:
    def __init__(self, own: Convolution) -> None:
        self._module, self._runner, self._epilogue = own.origin, own.origin._runner, Epilogue()
        self._apart: set[Any] = set()  # the kinds of residual that the kernels cannot add
        if "padding" in own.taken:
            self._runner = runner_of(self._runner.description._replace(window=own.window))
        if norm := own.taken.get("batch norm"):
            self._epilogue = Epilogue(epsilon=norm.origin.option("eps", 7, 1e-5))
        if isinstance(step := own.taken.get("activation"), Activation):
            self._epilogue = replace(self._epilogue, activation=step.function, negative_slope=step.slope)

    def is_stock_last(self, images: Tensor) -> bool:
        module, window = self._module, self._runner.description.window
        return stock_is_channels_last(images, module._weight_for_op(), window, module.groups, module.transposed)

    def __call__(self, images: Tensor, residual: Any = None, **vectors: Tensor) -> Tensor:
        epilogue = replace(self._epilogue, vectors=vectors | {"bias": self._module.bias}, residual=residual)
        if residual is None:
            return self._run(images, epilogue)
        if isinstance(residual, Tensor) and (kind := (images.shape, residual.shape, residual.dtype)) not in self._apart:
            try:
                return self._run(images, epilogue)
            except ValueError:  # it broadcasts or converts. Any other cause is raised again below
                self._apart = {*list(self._apart)[:63], kind}
        total = self._run(images, replace(epilogue, residual=None, activation="linear")) + residual
        if epilogue.activation == "leaky_relu":
            return functional.leaky_relu(total, epilogue.negative_slope)
        name = epilogue.activation.replace("hard_silu", "hardswish")
        return total if name == "linear" else getattr(functional, name)(total)

    def _run(self, images: Tensor, epilogue: Epilogue) -> Tensor:
        module, weight, text = self._module, self._module._weight_for_op(), self._runner.text
        if isinstance(module, nn.Linear):
            shape, residual = (*images.shape[:-1], module.out_features), epilogue.residual
            if residual is not None and residual.shape != shape:
                raise ValueError(f"the residual must have the shape {shape}")
            epilogue = replace(epilogue, residual=None if residual is None else _functional.as_sequences(residual))
            sequences, weight = _functional.batch_and_weight(_functional.as_sequences(images), weight, 1)
            return _ops.infer(text, sequences, weight, epilogue).mT.reshape(shape)
        batch, weight = _functional.batch_and_weight(images, weight, len(module.kernel_size))
        if batch.dim() != images.dim():
            raise NotImplementedError("an image without a batch axis")
        size = _functional.grown_size(batch, module._strides, module._growth) if module.transposed else ()
        return _ops.infer(text, in_format(batch, True) if batch.dim() > 3 else batch, weight, epilogue, size)
