"""Finding blocks of any shape, and choosing the regions that run on our kernels."""

import itertools

import numpy as np
import pytest

from blocksparse.graph import Convolution, Graph, Kernel, Opaque, Transposition, choose_regions, find_any_zeros
from blocksparse.graph._regions import _RUNTIME, _best_side
from blocksparse.lut import Window

CHANNELS = 128


def layer(source, density, **fields):
    """It writes the tensor after its source."""
    tiles = np.add.outer(range(8), range(8)) % 8 < 8 * density
    kernel = Kernel(np.kron(tiles, np.ones((16, 16)))[None])
    defaults = {"window": Window((1, 1)), "channel_map": kernel.own_map(), "kernel": kernel, "weights": CHANNELS**2}
    return Convolution(inputs=(source,), outputs=(source + 1,), **defaults | fields)


def choose(nodes, **options):
    regions = choose_regions(find_any_zeros(Graph(nodes, nodes[-1].outputs)), lambda _: CHANNELS * 784, **options)
    return [own.is_replaced for own in regions.graph.convolutions], regions


def test_a_sparse_layer_is_converted_only_if_its_region_pays_for_its_edges():
    chosen, regions = choose([layer(0, 0.5)])
    assert chosen == [False] and "changing the layout" in regions.graph.nodes[0].skipped
    assert choose([layer(number, 0.5) for number in range(8)])[0] == [True] * 8
    assert choose([layer(0, 0.5, channels_last=True)])[0] == [True]


def test_a_dense_layer_is_converted_only_to_spare_crossings():
    assert choose([layer(0, 1), layer(1, 1)])[0] == [False] * 2
    assert choose([layer(0, 1), layer(1, 1)], force=True)[0] == [True] * 2
    assert choose([layer(number, 1 if number in (0, 3) else 0.125) for number in range(6)])[0] == [False] + [True] * 5


@pytest.mark.parametrize(("passes_lost", "moves"), [(0, True), (10, False)])
def test_a_node_between_our_layers_moves_if_that_is_faster(passes_lost, moves):
    between = Opaque(inputs=(3,), outputs=(4,), takes_any_layout=True, passes_lost=passes_lost)
    chosen, regions = choose([between if number == 3 else layer(number, 0.125) for number in range(7)])
    assert all(chosen) and regions.moved == ({between} if moves else set())


def test_a_models_own_transposes_are_saved_rather_than_paid():
    first, last = (Transposition(inputs=(own,), outputs=(own + 1,), to_last=bool(own)) for own in (0, 2))
    chosen, regions = choose([first, layer(1, 1), last])
    assert chosen == [True] and regions.moved == {first, last}
    assert not choose([first, Opaque(inputs=(1,), outputs=(2,), takes_any_layout=True), last])[1].moved


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_best_of_all_divisions(seed):
    rng = np.random.default_rng(seed)
    gains = dict(enumerate(rng.normal(0, 3e7, 8).tolist()))
    ends = [*gains, _RUNTIME]
    crossings = [
        ({ends[own] for own in rng.choice(9, rng.integers(2, 5), False)}, rng.uniform(0, 2e7)) for _ in range(9)
    ]

    def worth(side):
        return sum(gains[node] for node in side) - sum(time for own, time in crossings if own & side and own - side)

    best = max(worth(set(side)) for count in range(9) for side in itertools.combinations(gains, count))
    assert worth(_best_side(gains, crossings, set()) & gains.keys()) == pytest.approx(best, abs=100)


@pytest.mark.parametrize("seed", range(20))
def test_any_zeros_are_found_and_no_weight_is_lost(seed):
    rng = np.random.default_rng(seed)
    block, groups = (int(rng.choice([1, 3, 16])), int(rng.choice([4, 8, 16]))), int(rng.choice([1, 2]))
    tiles = rng.random((48 // block[0], 96 // block[1])) < 0.25
    weights = np.kron(tiles, np.ones(block))[:, rng.permutation(96) if seed % 2 else slice(None)]
    kernel = Kernel(weights[None] * rng.standard_normal((2, 1, 1)), groups)
    (own,) = find_any_zeros(Graph([layer(0, 1, kernel=kernel, channel_map=kernel.own_map())], [1])).nodes
    kept = np.zeros(kernel.channels, int)
    np.add.at(kept, own.channel_map.pair_channels(), 1)
    assert kept.max() == 1 and kept[kernel.nonzero_pairs()].all()
    assert own.channel_map.pair_count <= 1.5 * np.count_nonzero(weights)
