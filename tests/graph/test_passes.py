"""The passes over graphs, with no framework. A small interpreter in NumPy says what a graph computes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from blocksparse.graph import (
    Activation,
    Add,
    Affine,
    Convolution,
    Graph,
    Kernel,
    Opaque,
    Padding,
    channels_last_tensors,
    find_zeros,
    match_chains,
    merge_affines,
    order_channels,
)
from blocksparse.lut import ChannelMap, Plan, Window
from tests.oracle import ACTIVATIONS, answer

CHANNELS = 16


def convolution(source, result, seed=0, padding="same", **fields):
    weights = np.random.default_rng(seed).standard_normal((3, CHANNELS, CHANNELS)) / 4
    defaults = {
        "window": Window(3, padding=padding),
        "channel_map": ChannelMap.grouped(CHANNELS, CHANNELS, 1),
        "kernel": Kernel(weights),
        "weights": weights.size,
        "channels_last": True,
        "skipped": None,
    }
    return Convolution(name=result, inputs=(source,), outputs=(result,), **defaults | fields)


def affine(source, result, **fields):
    gains = np.linspace(0.5, 2, CHANNELS)
    return Affine(inputs=(source,), outputs=(result,), **{"gains": gains, "channels_last": True} | fields)


def relu(source, result, **fields):
    return Activation(inputs=(source,), outputs=(result,), function="relu", **fields)


def pad(source, result, sides=(2, 0)):
    return Padding(inputs=(source,), outputs=(result,), sides=(sides,), channels_last=True)


def add(first, second, result):
    return Add(inputs=(first, second), outputs=(result,))


def apply(node, x, other=None, order=slice(None)):
    match node:
        case Convolution():
            flat = node.kernel.filters_of(*node.channel_map.pair_channels()).ravel()
            x = answer(Plan(node.ordered_map(), node.window.on(x.shape[1])), "fprop", x, flat)
            for step in (step for role, step in node.taken.items() if role != "padding"):
                x = apply(step, x, other, order if node.output_order is None else node.output_order)
            return x
        case Padding():
            return np.pad(x, [(0, 0), *node.sides, (0, 0)])
        case Affine():
            return x * node.gains[order]
        case Add():
            return x + other
        case Activation():
            return ACTIVATIONS[node.function][0](x, node.slope)
    return np.roll(x, 1, -1)


def run(graph):
    values = {"x": np.random.default_rng(0).standard_normal((2, 7, CHANNELS))}
    for node in graph.nodes:
        values[node.outputs[0]] = apply(node, *(values[tensor] for tensor in node.inputs))
    return [values[tensor] for tensor in graph.outputs]


def roles(nodes, outputs=None, **options):
    graph = match_chains(Graph(nodes, outputs or nodes[-1].outputs), **options)
    return {own.name: tuple(own.taken) for own in graph.convolutions if own.is_replaced}


def unit(**changes):
    nodes = {
        "pad": pad("x", "p", (1, 1)),
        "convolution": convolution("p", "c", padding="valid"),
        "affine": affine("c", "n"),
        "add": add("x", "n", "a"),
        "relu": relu("a", "y"),
    }
    return [replace(node, **changes.get(name, {})) for name, node in nodes.items()]


def test_a_whole_chain_becomes_one_node():
    (own,) = match_chains(Graph(unit(), ["y"])).nodes
    assert (own.inputs, own.outputs, own.window.padding) == (("x", "x"), ("y",), ((1, 1),))
    assert tuple(own.taken) == ("padding", "batch norm", "add", "activation")


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({"affine": {"stays": True}}, ("padding",)),
        ({"affine": {"channels_last": False}}, ("padding",)),
        ({"add": {"precision": "float16"}}, ("padding", "batch norm")),
        ({"pad": {"stays": True}, "relu": {"stays": True}}, ("batch norm", "add")),
        ({"convolution": {"room": ("batch norm", "activation")}}, ("batch norm",)),
        ({"convolution": {"window": Window(3, 2, padding="same")}}, ("batch norm", "add", "activation")),
    ],
)
def test_a_chain_ends_at_what_must_stay(changes, taken):
    assert roles(unit(**changes)) == {"c": taken}


@pytest.mark.parametrize(("tensor", "count"), [("p", 3), ("c", 1), ("n", 2), ("a", 3)])
def test_a_tensor_that_is_an_output_does_not_vanish(tensor, count):
    assert len(roles(unit(), ["y", tensor])["c"]) == count


def test_a_sparse_layer_has_the_first_claim_on_an_add():
    nodes = [convolution("x", "dense", skipped="dense"), convolution("x", "sparse"), add("dense", "sparse", "y")]
    assert roles(nodes) == {"sparse": ("add",)}


def test_a_dense_layer_is_converted_only_for_a_step_after_it():
    dense = convolution("p", "c", skipped="dense")
    assert roles([pad("x", "p"), dense]) == {}
    assert roles([pad("x", "p"), dense, relu("c", "y")]) == {"c": ("padding", "activation")}
    assert roles([pad("x", "p"), dense, relu("c", "y")], converts=False) == {}


def scattered(seed):
    outputs = np.random.default_rng(seed).permutation(CHANNELS).reshape(4, -1)
    return {"channel_map": ChannelMap([(range(k, k + 8), own) for k, own in enumerate(outputs)], 16, 16)}


def test_outputs_are_put_side_by_side_only_for_the_next_convolution():
    first = convolution("x", "a", is_regrouped=True, **scattered(0))
    for last, moves in (convolution("b", "y"), True), (convolution("b", "y", keeps_order=True), False):
        graph = order_channels(match_chains(Graph([first, affine("a", "b"), last], ["y"])))
        blocks = graph.convolutions[0].ordered_map().blocks
        assert ([output for _, outputs in blocks for output in outputs] == list(range(CHANNELS))) == moves


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_results(seed):
    rng, nodes, tensors = np.random.default_rng(seed), [], ["x"]
    for number in range(14):
        source, result = tensors[-1] if rng.random() < 0.85 else str(rng.choice(tensors)), f"t{number}"
        options = [
            [convolution(source, result, number, is_regrouped=True, **scattered(number))],
            [convolution(source, result, number, skipped="dense")],
            [pad(source, f"p{number}"), convolution(f"p{number}", result, number, padding="valid")],
            [affine(source, result, stays=rng.random() < 0.2)],
            [add(*rng.permutation([source, rng.choice(tensors)]).tolist(), result)],
            [relu(source, result)],
            [Opaque(inputs=(source,), outputs=(result,))],
        ]
        nodes += options[rng.choice(len(options), p=[0.3, 0.1, 0.1, 0.15, 0.15, 0.15, 0.05])]
        tensors.append(result)
    graph = Graph(nodes, [tensors[-1], str(rng.choice(tensors))])
    np.testing.assert_allclose(run(order_channels(match_chains(graph))), run(graph), rtol=1e-9, atol=1e-9)


def test_blocks_of_zeros_are_found_and_nothing_is_lost():
    weights = np.random.default_rng(0).standard_normal((3, 16, 16)) * np.kron(np.eye(4), np.ones((4, 4)))
    nodes = [convolution("x", "a", kernel=Kernel(weights), skipped=""), convolution("a", "y", skipped="")]
    graph = find_zeros(Graph(nodes, ["y"]), (4, 4))
    assert [(own.channel_map.density, own.weights) for own in graph.convolutions] == [(0.25, 192), (1, 768)]
    assert [own.skipped for own in graph.convolutions] == [None, "too few blocks of zeros"]
    np.testing.assert_allclose(run(graph), run(Graph(nodes, ["y"])))


def test_channels_last_spreads_until_a_node_needs_the_original_layout():
    nodes = [
        relu("x", "before"),
        convolution("before", "a", channels_last=False),
        Opaque(inputs=("a",), outputs=("pooled",), takes_any_layout=True),
        Opaque(inputs=("pooled",), outputs=("viewed",)),
        relu("viewed", "y"),
    ]
    assert channels_last_tensors(Graph(nodes, ["y"])) == {"a", "pooled"}


def test_the_graph_and_the_pruning_import_no_framework():
    script = "import sys, blocksparse.graph, blocksparse.pruning; print({'keras', 'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_run_of_affine_nodes_becomes_one():
    rng = np.random.default_rng(0)
    steps = [(rng.standard_normal(size), rng.standard_normal(size)) for size in (CHANNELS, 1, CHANNELS)]
    nodes = [
        affine(number, number + 1, gains=gains, shifts=shifts, channels_last=True if len(gains) > 1 else None)
        for number, (gains, shifts) in enumerate(steps)
    ]
    (joined,) = merge_affines(Graph(nodes, [3])).nodes
    x = want = rng.standard_normal(CHANNELS)
    for gains, shifts in steps:
        want = want * gains + shifts
    np.testing.assert_allclose(x * joined.gains + joined.shifts, want)
    assert (joined.inputs, joined.outputs, joined.channels_last) == ((0,), (3,), True)
    assert len(merge_affines(Graph(nodes, [1, 3])).nodes) == 2
    for change in {"channels_last": False}, {"stays": True}, {"shifts": None}:
        assert len(merge_affines(Graph([*nodes[:2], replace(nodes[2], **change)], [3])).nodes) == 2
