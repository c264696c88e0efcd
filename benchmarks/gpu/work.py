"""A layer as calls of the core, and the least work that they take. Needs no framework."""

import math

import numpy as np

from blocksparse.lut import Plan, Window

from ..layers import Layer

# What each pass computes, named after its result.
RESULTS = {"forward": ("y",), "step": ("y", "dx", "dkernel")}
ELEMENT_BYTES = 2


def plan_of(layer: Layer) -> Plan:
    """For a transposed layer, that of the convolution that runs the other way."""
    window = Window(layer.filter_size, layer.stride, layer.dilation, "same")
    if layer.transposed:
        return Plan(layer.channel_map.transposed(), window.on(layer.output_size))
    return Plan(layer.channel_map, window.on(layer.image_size))


def core_call(layer: Layer, result: str) -> tuple[str, str, str]:
    """The core's pass for a result, and the names of its source and operand."""
    forward, backward = ("bprop", "fprop") if layer.transposed else ("fprop", "bprop")
    images = ("dy", "x") if layer.transposed else ("x", "dy")
    return {"y": (forward, "x", "kernel"), "dx": (backward, "dy", "kernel"), "dkernel": ("updat", *images)}[result]


def least_bytes(layer: Layer, batch: int, result: str) -> int:
    """Each connected channel read once, and the whole result written once."""
    links = layer.channel_map
    inputs, outputs = batch * math.prod(layer.image_size), batch * math.prod(layer.output_size)
    x = inputs * (links.in_channels if result == "dx" else int(np.count_nonzero(links.fan_out)))
    y = outputs * (links.out_channels if result == "y" else int(np.count_nonzero(links.fan_in)))
    return (x + y + links.pair_count * math.prod(layer.filter_size)) * ELEMENT_BYTES
