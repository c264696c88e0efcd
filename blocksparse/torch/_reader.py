"""From traced modules to the graph. A node's origin is its `Step`, and a convolution's its module."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..core._c_api import VECTORS
from ..graph import ROLES, Activation, Add, Affine, Convolution, Graph, Kernel, Node, Opaque, Padding
from ..lut import ChannelMap, Window
from ..pruning._samples import Array
from ._twins import CONVOLUTIONS, SPARSE, as_convolution, current_weight, is_plain

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_NORM_VECTORS = dict(zip(VECTORS[2:], ("weight", "bias", "running_mean", "running_var"), strict=True))
_ADDS = operator.add, torch.add, "add", "add_"
_ZERO_PADS = nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d, nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d
# A module's class, a function or a method's name.
_ACTIVATIONS = {
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.ReLU6, functional.relu6), "relu6"),
    **dict.fromkeys((nn.LeakyReLU, functional.leaky_relu), "leaky_relu"),
    **dict.fromkeys((nn.SiLU, functional.silu), "silu"),
    **dict.fromkeys((nn.Hardswish, functional.hardswish), "hard_silu"),
    **dict.fromkeys((nn.GELU, functional.gelu), "gelu"),
}
# The names of other modules, functions and methods that take images in either memory format, and keep it.
_ANY_LAYOUT = ("pool", "batchnorm", "upsample", "interpolate", "sigmoid", "tanh", "mean", "mul", "add", "cat")


class Step(NamedTuple):
    """A node of the trace of `root`."""

    root: nn.Module
    node: fx.Node

    @property
    def module(self) -> Any:
        return self.root.get_submodule(self.node.target) if self.node.op == "call_module" else None

    @property
    def operation(self) -> Any:
        return self.node.target if self.module is None else type(self.module)

    def option(self, name: str, place: int, default: Any = None) -> Any:
        """A module's attribute, or a function's argument."""
        if self.module is not None:
            return getattr(self.module, name, default)
        return self.node.args[place] if place < len(self.node.args) else self.node.kwargs.get(name, default)

    def norm_paths(self) -> dict[str, Any]:
        """Where a batch norm's vectors lie within `root`, by their names in an epilogue. None if one is computed."""
        given = {
            own: self.option(name, place)
            for (own, name), place in zip(_NORM_VECTORS.items(), (3, 4, 1, 2), strict=True)
        }
        if self.module is not None:
            return {own: f"{self.node.target}.{_NORM_VECTORS[own]}" for own in given if given[own] is not None}
        return {own: node.target if node.op == "get_attr" else None for own, node in given.items() if node is not None}

    def norm_vectors(self) -> dict[str, Tensor]:
        return {name: self.attribute(path) for name, path in self.norm_paths().items()}

    def attribute(self, path: str) -> Any:
        return operator.attrgetter(path)(self.root)


def read_convolution(
    module: nn.Module, name: str = "", reads_kernel: bool = False, rank: int = 1, **fields: Any
) -> Convolution:
    """As yet without tensors. `rank` is that of the images that a `Linear` module gets."""
    own, is_ours = as_convolution(module), isinstance(module, SPARSE)
    channels = max(own.in_channels, own.groups), max(own.out_channels, own.groups)  # a lazy module has none yet
    channel_map = module.channel_map if is_ours else ChannelMap.grouped(*channels, own.groups)
    is_open = is_plain(module) and own.padding_mode == "zeros"
    if own.kernel_size and (reads_kernel or is_ours):
        window = Window(own.kernel_size, own.stride, own.dilation, own.padding)
    else:
        window = Window(own.kernel_size or (1,) * max(rank, 1))
    fields.setdefault("room", (ROLES[own.transposed :] if own.kernel_size else ROLES[2:]) if is_open else ())
    return Convolution(
        origin=module,
        name=name,
        window=window,
        channel_map=channel_map,
        kernel=_read_kernel(module, name) if reads_kernel else None,
        weights=channel_map.pair_count * window.taps,
        channels_last=not own.kernel_size,
        has_bias=module.bias is not None,
        is_plain=is_open and not own.transposed and own.groups == 1,
        is_ours=is_ours,
        **fields,
    )


def read_graph(parts: Sequence[tuple[nn.Module, fx.Graph]], layers: Mapping[nn.Module, Convolution]) -> Graph:
    """The tensors are the traces' nodes."""
    steps = [Step(root, node) for root, traced in parts for node in traced.nodes]
    uses = Counter(id(step.module) for step in steps)
    uses.update(id(step.attribute(step.node.target)) for step in steps if step.node.op == "get_attr")
    nodes, outputs, unwired = list[Node](), list[fx.Node](), dict(layers)
    for step in steps:
        node, inputs = step.node, list[fx.Node]()
        fx.map_arg((node.args, node.kwargs), inputs.append)
        tensors: dict[str, Any] = {"inputs": tuple(inputs), "outputs": (node,)}
        if node.op == "output":
            outputs += inputs
        elif step.module in layers and uses[id(step.module)] == 1 and len(node.args) == 1 and not node.kwargs:
            is_read = any(uses[id(weight)] for weight in step.module.parameters())
            own = unwired.pop(step.module)
            nodes.append(replace(own, keeps_order=own.keeps_order or is_read, **tensors))
        elif node.op != "placeholder":
            name = node.target if node.op == "call_module" else node.name
            nodes.append(replace(_read_step(step, uses), origin=step, name=name, **tensors))
    return Graph([*nodes, *unwired.values()], outputs)


def _read_step(step: Step, uses: Counter[int]) -> Node:
    """`uses` counts the calls of each module and the readings of each tensor, by their ids."""
    operation, node = step.operation, step.node
    is_unary = len(node.all_input_nodes) == 1 and node.args[:1] == (node.all_input_nodes[0],)
    if node.op == "get_attr":
        return Opaque()
    if operation in (*_NORMS, functional.batch_norm) and node.args and not step.option("training", 5):
        paths, is_module = step.norm_paths(), step.module is not None
        if "mean" in paths and None not in paths.values() and (not is_module or uses[id(step.module)] == 1):
            vectors = step.norm_vectors()
            if all(uses[id(own)] == (not is_module) and not own.is_meta for own in vectors.values()):
                gamma, variance = (as_array(vectors.get(name, 1)) for name in ("gamma", "variance"))
                return Affine(gains=gamma / np.sqrt(variance + step.option("eps", 7, 1e-5)), channels_last=False)
    elif operation in _ADDS and len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs:
        return Add()
    elif operation in _ACTIVATIONS and is_unary and step.option("approximate", 9, "none") == "none":
        is_leaky = _ACTIVATIONS[operation] == "leaky_relu"
        return Activation(
            function=_ACTIVATIONS[operation], slope=step.option("negative_slope", 1, 0.01) if is_leaky else 0
        )
    elif operation in (*_ZERO_PADS, functional.pad) and is_unary:
        sides = list(step.option("padding" if step.module is not None else "pad", 1))
        if (
            step.option("mode", 2, "constant") == "constant"
            and not step.option("value", 3)
            and min(sides, default=-1) >= 0
        ):
            return Padding(sides=tuple(zip(sides[-2::-2], sides[::-2], strict=True)), channels_last=False)
    name = getattr(operation, "__name__", str(operation)).lower()
    is_known = any(word in name for word in _ANY_LAYOUT) or isinstance(step.module, CONVOLUTIONS)
    return Opaque(takes_any_layout=is_known)


def _read_kernel(module: nn.Module, name: str) -> Kernel:
    weight, own = current_weight(module).detach().cpu(), as_convolution(module)
    weights = (weight.float() if weight.dtype == torch.bfloat16 else weight).reshape(*weight.shape[:2], -1).numpy()
    if not own.transposed:
        return Kernel(weights.T, own.groups, name)
    by_group = weights.reshape(own.groups, -1, *weights.shape[1:])  # (group, input, output, tap)
    return Kernel(by_group.transpose(3, 1, 0, 2).reshape(weights.shape[2], -1, own.out_channels), own.groups, name)


def as_array(tensor: Any) -> Array:
    """A copy, since a model may write its next outputs into the same tensor."""
    return np.asarray(torch.as_tensor(tensor).detach().to("cpu", torch.float32, copy=True))
