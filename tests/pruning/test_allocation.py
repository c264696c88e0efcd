"""How calibration pairs outputs, and how it spreads density and block size over the layers."""

import numpy as np
import pytest

from blocksparse.pruning._allocation import Shape, options_of, spread
from blocksparse.pruning._pairing import pair_outputs
from blocksparse.pruning._tiles import Tiles

NARROW, WIDE = Shape((1, 4), True), Shape((1, 16), False)


def layer(error=1.0, operations=1.0, wide_loss=2, wide_speed=1.0, sparse_overhead=0.0):
    def cycles(own):
        speed = wide_speed if own.output_counts.max() == 16 else 1
        return operations * (own.density / speed + sparse_overhead * (own.density < 1))

    return options_of((32, 32), operations, {NARROW: error, WIDE: wide_loss * error}, 2.25, cycles)


def test_operations_go_where_they_remove_most_error():
    (touchy, _), (cheap, _), (dear, _) = spread([layer(100), layer(), layer(operations=4)], 0.5)
    assert touchy == 1 > cheap > dear and 2.95 < touchy + cheap + 4 * dear <= 3


@pytest.mark.parametrize("density", np.linspace(0.3, 0.5, 7))
def test_a_wide_block_is_taken_only_where_it_buys_time_cheaply(density):
    layers = [layer(), layer(wide_loss=1.1, wide_speed=3), layer(wide_loss=9, wide_speed=3)]
    assert [shape for _, shape in spread(layers, density)] == [NARROW, WIDE, NARROW]


def test_a_layer_that_pruning_hardly_speeds_up_stays_dense_the_longest():
    densities = [density for density, _ in spread([layer(), layer(sparse_overhead=0.6), layer()], 0.7)]
    assert densities[1] == 1 and max(densities[::2]) <= 0.7


@pytest.mark.parametrize("seed", range(10))
def test_any_budget_is_kept_or_else_every_layer_is_at_its_sparsest(seed):
    rng = np.random.default_rng(seed)
    layers = [layer(*rng.lognormal(size=5) * (seed > 0, 1, 1, 1, 1)) for _ in range(rng.integers(1, 7))]
    operations = [own.dense_operations for own in layers]
    for budget in (0.01, rng.uniform(0.06, 1), 1):
        kept = np.average([density for density, _ in spread(layers, budget)], weights=operations)
        assert kept == pytest.approx(budget if budget == 1 else min(kept, budget) if budget > 0.05 else 0.05)


@pytest.mark.parametrize("size", [2, 4, 16])
def test_outputs_that_want_the_same_inputs_are_found(size):
    rng = np.random.default_rng(size)
    families = rng.permutation(8 * size) // size
    strength = (rng.random((200, 8)) < 0.5)[:, families] * 10 + rng.random((200, 8 * size))
    tiles = pair_outputs(strength, size, 0.5)
    np.testing.assert_array_equal(tiles[:, None] == tiles, families[:, None] == families)


@pytest.mark.parametrize(("outputs", "size"), [(1, 4), (3, 4), (7, 2), (23, 4), (20, 6), (9, 3), (41, 16)])
@pytest.mark.parametrize("scale", [0, 1e-30, 1])
def test_any_number_of_outputs_fills_whole_tiles(outputs, size, scale):
    strength = np.random.default_rng(0).random((5, outputs)) * scale
    tiles = Tiles(np.arange(5), pair_outputs(strength, size, 0.3))
    np.testing.assert_array_equal(np.sort(tiles.outputs), np.arange(outputs) // size)
    np.testing.assert_allclose(tiles.sums(strength), strength @ (tiles.outputs[:, None] == np.unique(tiles.outputs)))


@pytest.mark.parametrize("size", [2, 4, 16])
def test_tiles_stay_within_spans_that_threads_can_share_out(size):
    tiles = pair_outputs(np.random.default_rng(0).random((8, 1280)), size, 0.5)
    np.testing.assert_array_equal(tiles * size // 512, np.arange(1280) // 512)
    assert (np.diff(tiles) < 0).any()


def test_a_wide_block_is_not_taken_below_the_density_that_it_was_tried_at():
    layers = [layer(wide_loss=1.1, wide_speed=3)] * 2
    assert [{shape for _, shape in spread(layers, density)} for density in (0.55, 0.25)] == [{WIDE}, {NARROW}]
