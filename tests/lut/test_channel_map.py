import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from blocksparse.lut import ChannelMap
from tests.cases import random_map


def pair_counts(channel_map):
    counts = np.zeros((channel_map.in_channels, channel_map.out_channels), int)
    for inputs, outputs in channel_map.blocks:
        counts[np.ix_(inputs, outputs)] += 1
    return counts


def is_connected(channel_map):
    counts = pair_counts(channel_map)
    return counts.any(axis=0).all() and counts.any(axis=1).all()


def test_lists_may_be_of_any_kind():
    kinds = [([2, 0], (1,)), (range(1, 3), np.array([0, 3], np.uint8)), ([np.int64(4)], np.array([2], np.int16))]
    channel_map = ChannelMap(iter(kinds))
    assert channel_map.blocks == (((2, 0), (1,)), ((1, 2), (0, 3)), ((4,), (2,)))
    assert (channel_map.in_channels, channel_map.out_channels, channel_map.density) == (5, 4, 7 / 20)
    assert ChannelMap(np.array([[[0, 1], [1, 0]]])).blocks == (((0, 1), (1, 0)),)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (([], [0]), "block 1 must have 1 to"),
        (([0], range(0)), "block 1 must have 1 to"),
        (([0], range(2**70)), "block 1 must have 1 to"),
        (([-1], [0]), "block 1: each input .* got -1"),
        (([0], [1.5]), "block 1: each output .* got 1.5"),
        (([0], np.array([0.5])), "block 1: each output .* got 0.5"),
        (([0, True], [0]), "block 1: each input .* got True"),
        ((np.array([True]), [0]), "block 1: each input .* got True"),
        (([2**64], [0]), "block 1: each input .* got 18446744073709551616"),
        (([0, 2**63], [0]), "block 1: each input .* got 9"),
        ((["0"], [0]), "block 1: each input .* got '0'"),
        (([[0], [1]], [0]), r"block 1: each input .* got \[0\]"),
        (([4], [0]), "block 1: each input must be from 0 to 3 since in_channels is 4, got 4"),
        (([0], [2, 1, 2]), "block 1 lists output 2 twice"),
        ((0, [0]), "block 1: the inputs must be a list"),
        (({0, 1}, [0]), "block 1: the inputs must be a list"),
        (([0], [0], [0]), "block 1 must be a pair"),
        ((range(2**20), range(2**20)), "pairs, and the limit is"),
    ],
)
def test_a_bad_block_is_named(block, message):
    with pytest.raises(ValueError, match=message):
        ChannelMap([([0], [0]), block], in_channels=4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ChannelMap([]), "at least one block"),
        (lambda: ChannelMap(64), "blocks must be a list"),
        (lambda: ChannelMap.grouped(8, 4, 5), "groups must be an integer from 1 to 4, got 5"),
        (lambda: ChannelMap.grouped(2**40, 4, 1), "in_channels"),
        (lambda: ChannelMap.banded(8, 8, 2, step=3), "must not exceed block"),
        (lambda: ChannelMap.random(64, 64, 16, 0.1), "density of at least 0.25"),
        (lambda: ChannelMap.random(64, 64, 16, float("nan")), "density must be a number from 0 to 1"),
        (lambda: ChannelMap.random(2**22, 2**22, 1, 0.5), "the limit is"),
        (lambda: ChannelMap.small_world(64, 64, 16, neighbors=5), "neighbors must be an integer from 1 to 4"),
        (lambda: ChannelMap.from_mask([[0, 2]]), r"only 0 and 1, got 2 at \[0, 1\]"),
        (lambda: ChannelMap.from_mask([1, 0]), "mask must be a matrix"),
        (lambda: ChannelMap.from_mask([[1]], 4, in_channels=5), "need a mask"),
        (lambda: ChannelMap.from_kernel(np.zeros((3, 2, 2))), "all zero"),
        (lambda: ChannelMap.from_config({"version": 2}), "version 2.*upgrade"),
        (lambda: ChannelMap.from_config({"version": 1}), "damaged"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_map_is_immutable():
    inputs = np.array([0, 1])
    channel_map = ChannelMap([(inputs, [0])])
    inputs[0] = 1
    assert channel_map.blocks == (((0, 1), (0,)),)
    with pytest.raises(AttributeError, match="immutable"):
        channel_map.in_channels = 3
    with pytest.raises(ValueError, match="read-only"):
        channel_map.input_counts[0] = 1


@pytest.mark.parametrize("seed", range(40))
def test_derived_facts_and_round_trips(seed):
    channel_map = random_map(np.random.default_rng(seed))
    counts = pair_counts(channel_map)
    pairs = [(c, k) for inputs, outputs in channel_map.blocks for k in outputs for c in inputs]
    assert list(zip(*channel_map.pair_channels(), strict=True)) == pairs
    np.testing.assert_array_equal(channel_map.fan_in, counts.sum(axis=0))
    np.testing.assert_array_equal(channel_map.fan_out, counts.sum(axis=1))
    np.testing.assert_array_equal(pair_counts(channel_map.transposed()), counts.T)
    np.testing.assert_array_equal(pair_counts(ChannelMap.from_kernel(counts[None])), counts > 0)
    saved = ChannelMap.from_config(json.loads(json.dumps(channel_map.to_config())))
    for twin in (saved, pickle.loads(pickle.dumps(channel_map)), copy.deepcopy(channel_map), ChannelMap(channel_map)):
        assert (twin, hash(twin), twin.blocks) == (channel_map, hash(channel_map), channel_map.blocks)


@pytest.mark.parametrize("seed", range(60))
def test_constructors_connect_every_channel(seed):
    rng = np.random.default_rng(seed)
    channels, block = rng.integers(1, 70, 2), rng.integers(1, 12, 2)
    rows, columns = -(-channels // block)
    density = rng.uniform(1 / min(rows, columns), 1)
    sparse = ChannelMap.random(*channels, block, density, seed)
    assert len(sparse) == round(density * rows * columns)
    assert sparse == ChannelMap.random(*channels, block, density, seed)
    neighbors = rng.integers(-(-rows // columns), rows + 1)
    small_world = ChannelMap.small_world(*channels, block, neighbors, rng.random(), seed)
    assert len(small_world) == neighbors * columns
    groups = rng.integers(1, channels.min() + 1)
    for channel_map in (
        sparse,
        small_world,
        ChannelMap.grouped(*channels, groups),
        ChannelMap.shuffled(*channels, groups),
    ):
        assert is_connected(channel_map)
        assert pair_counts(channel_map).max() == 1
    assert is_connected(ChannelMap.banded(*channels, block))


def test_small_world_is_a_ring_until_it_is_rewired():
    ring = sum(np.roll(np.eye(12, dtype=int), shift, axis=0) for shift in (-1, 0, 1))
    np.testing.assert_array_equal(pair_counts(ChannelMap.small_world(12, 12, 1, rewire=0)), ring)
    assert (pair_counts(ChannelMap.small_world(12, 12, 1, rewire=1)) > ring).any()


def test_from_kernel_with_tiles_that_do_not_divide_the_channels():
    kernel = np.zeros((3, 3, 5, 7))
    kernel[1, 2, 4, 6] = kernel[0, 0, 1, 3] = -1e-30
    assert ChannelMap.from_kernel(kernel, block=(2, 3)).blocks == (((0, 1), (3, 4, 5)), ((4,), (6,)))


def test_the_planner_and_the_binding_work_without_tensorflow():
    script = """
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import numpy as np
from blocksparse import ChannelMap
from blocksparse.core import CorePlan
from blocksparse.lut import Plan, Window
plan = CorePlan(Plan(ChannelMap.depthwise(1), Window(2).on(3)))
print(plan.run("fprop", np.ones((1, 3, 1)), np.array([1.0, 2.0])).ravel())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3. 3.]\n"
