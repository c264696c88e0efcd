"""What sparsify keeps, against Keras's own layers on the same weights."""

import keras
import numpy as np
import pytest
from keras import layers as stock

from blocksparse import ChannelMap, layers, sparsify
from tests.keras.helpers import assert_same_results, sparse_layers, stack


def convert(model, *args, **options):
    sparse, report = sparsify(model, *args, verbose=False, return_report=True, **options)
    return sparse, {row.name: row for row in report.layers}


def block_energies(kernel, block):
    squares = np.square(np.asarray(kernel, np.float64)).reshape(-1, *kernel.shape[-2:]).sum(axis=0)
    return squares.reshape(len(squares) // block[0], block[0], -1, block[1]).sum(axis=(1, 3))


def shuffled_mask(rng, shape, block, density):
    """Blocks whose channels are scattered."""
    mask = np.zeros(shape, bool)
    mask[ChannelMap.random(*shape, block, density, seed=int(rng.integers(99))).pair_channels()] = True
    return mask[rng.permutation(shape[0])][:, rng.permutation(shape[1])]


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((9, 12), lambda: stock.Conv1D(18, 3, groups=3, padding="causal", dilation_rate=2)),
        ((9, 8, 16), lambda: stock.Conv2D(32, (3, 2), 2, "same", groups=4, activation="gelu")),
        ((4, 5, 6, 8), lambda: stock.Conv3D(8, 2, groups=2, use_bias=False)),
        ((16, None, None), lambda: stock.Conv2D(16, 3, groups=2, data_format="channels_first")),
        ((9, 8, 6), lambda: stock.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)),
        ((9, 5), lambda: stock.DepthwiseConv1D(3, dilation_rate=2)),
    ],
)
def test_grouped_layers_convert_without_loss(shape, make):
    model = stack(shape, make())
    sparse, rows = convert(model)
    assert len(sparse_layers(sparse)) == 1 and sparse.count_params() == model.count_params()
    assert [(row.norm_kept, row.flops_after) for row in rows.values()] == [
        (1, row.flops_before) for row in rows.values()
    ]
    assert_same_results(sparse, model)


@pytest.mark.parametrize("density", [None, 0.25, 0.5])
@pytest.mark.parametrize("kind", [stock.Conv2D, stock.Conv2DTranspose])
def test_scattered_blocks_of_zeros_convert_without_loss(kind, density):
    model = stack((6, 5, 32), kind(48, 3, 2, "same"))
    kernel = model.layers[0].kernel
    kernel.assign(kernel * shuffled_mask(np.random.default_rng(0), kernel.shape[-2:], 8, 0.25))
    sparse, _ = convert(model, density)
    assert sparse.layers[0].channel_map.density == 0.25
    np.testing.assert_array_equal(sparse.layers[0].dense_kernel(), kernel)
    assert_same_results(sparse, model)


def test_stray_zeros_within_blocks_do_not_break_them_up():
    model, rng = stack((6, 64), stock.Conv1D(64, 1)), np.random.default_rng(0)
    kernel = model.layers[0].kernel
    kernel.assign(kernel * np.kron(np.eye(4), np.ones((16, 16))) * (rng.random((64, 64)) < 0.7))
    sparse, _ = convert(model)
    assert sparse.layers[0].channel_map == ChannelMap.grouped(64, 64, 4)
    assert_same_results(sparse, model)


@pytest.mark.parametrize("kept", [0, 0.6, 1])
def test_a_layer_without_useful_zeros_stays(kept):
    model = stack((6, 32), stock.Conv1D(32, 1, name="conv"))
    kernel = model.layers[0].kernel
    kernel.assign(kernel * (np.random.default_rng(0).random((32, 32)) < kept))
    sparse, rows = convert(model)
    assert not sparse_layers(sparse) and rows["conv"].skipped == "too few blocks of zeros"
    assert_same_results(sparse, model)


def test_the_strongest_blocks_are_kept_and_reported():
    model = stack((6, 5, 64), stock.Conv2D(32, 3, name="conv"))
    kernel = model.layers[0].kernel.numpy()
    sparse, rows = convert(model, 0.5, (8, 4), regroup=False)
    energies, kept = (block_energies(each, (8, 4)) for each in (kernel, sparse.layers[0].dense_kernel()))
    is_best_of_its_outputs = energies == energies.max(axis=0)
    assert (kept > 0).sum() == 32 and kept[is_best_of_its_outputs].all()
    assert energies[(kept > 0) & ~is_best_of_its_outputs].min() > energies[kept == 0].max()
    row = rows["conv"]
    assert row.norm_kept == pytest.approx(np.sqrt(kept.sum() / energies.sum()))
    assert (row.density, row.flops_before, row.flops_after) == (0.5, 2 * kernel.size * 4 * 3, kernel.size * 4 * 3)


@pytest.mark.parametrize("seed", range(12))
def test_a_pruned_layer_is_its_source_without_some_blocks(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    inputs, outputs, *block = map(int, (*rng.integers(33, 60, 2), *rng.integers(4, 9, 2)))
    kind = getattr(stock, f"Conv{rank}D{'Transpose' * (seed % 2)}")
    options = {"output_padding": 1} if seed % 4 == 1 else {}
    model = stack(
        (*[5] * rank, inputs), kind(outputs, 3, 2, ["same", "valid"][seed // 2 % 2], activation="relu", **options)
    )
    kernel = model.layers[0].kernel
    kernel.assign(kernel * rng.lognormal(0, 1.5, kernel.shape[-1]) * rng.lognormal(0, 1.5, (kernel.shape[-2], 1)))
    sparse, _ = convert(model, 0.3, block)
    (layer,) = sparse_layers(sparse)
    channel_map, pruned = layer.channel_map, layer.dense_kernel().numpy()
    assert channel_map.fan_in.min() > 0
    assert 0.3 - np.prod(block) / (inputs * outputs) <= channel_map.density <= 0.3 + 1e-3
    assert [channel_map.input_counts.max(), channel_map.output_counts.max()] == block
    assert np.count_nonzero(pruned) == channel_map.pair_count * 3**rank
    np.testing.assert_array_equal(pruned[pruned != 0], kernel.numpy()[pruned != 0])
    kernel.assign(pruned)
    assert_same_results(sparse, model)


def test_a_grouped_layer_is_pruned_within_its_groups():
    model = stack((6, 64), stock.Conv1D(64, 3, groups=2))
    sparse, _ = convert(model, 0.25, 8)
    pruned = sparse.layers[0].dense_kernel().numpy()
    assert sparse.layers[0].channel_map.density == 0.25 and not pruned[:, :32, 32:].any()
    model.layers[0].kernel.assign(model.layers[0].kernel * (pruned[:, :32] + pruned[:, 32:] != 0))
    assert_same_results(sparse, model)


def test_a_separable_layer_has_its_pointwise_half_pruned():
    model = stack((9, 8, 32), stock.SeparableConv2D(48, 3, 2, "same", depth_multiplier=2, activation="relu", name="it"))
    sparse, rows = convert(model, 0.25)
    assert [layer.channel_map.density for layer in sparse.layers] == [1 / 32, 0.25]
    assert (rows["it"].flops_before, rows["it"].flops_after) == (40 * (9 * 64 + 64 * 48), 40 * (9 * 64 + 16 * 48))
    model.layers[0].pointwise_kernel.assign(sparse.get_layer("it").dense_kernel())
    assert_same_results(sparse, model)


def test_a_layer_that_cannot_be_cut_takes_nothing_from_the_others():
    model = stack((8, 16), stock.Conv1D(512, 9, padding="same", name="narrow"), stock.Conv1D(128, 1, name="wide"))
    assert [row.density for row in convert(model, 0.25, scope="model")[1].values()] == [1, 0.25]


def test_weak_outputs_stay_connected_whatever_the_density():
    model = stack((6, 64), stock.Conv1D(64, 1))
    model.layers[0].kernel.assign(model.layers[0].kernel * np.repeat([1, 1e-3, 0, 1e-30], 16))
    assert convert(model, 0.01, 8, regroup=False)[0].layers[0].channel_map.fan_in.tolist() == [8] * 64


@pytest.mark.parametrize("seed", range(4))
def test_regrouping_finds_scattered_strong_blocks(seed):
    model = stack((6, 5, 64), stock.Conv2D(96, 3, name="conv"))
    kernel = model.layers[0].kernel
    kernel.assign(kernel * np.where(shuffled_mask(np.random.default_rng(seed), (64, 96), 8, 0.25), 1, 0.05))
    plain, regrouped = (convert(model, 0.25, 8, regroup=choice)[1]["conv"] for choice in (False, True))
    assert plain.norm_kept < 0.7 and not plain.regrouped
    assert regrouped.norm_kept > 0.99 and regrouped.regrouped and regrouped.density == 0.25


def test_ranking_across_the_model_ignores_scale_and_takes_most_from_the_layer_that_can_spare_it():
    model = stack((6, 64), stock.Conv1D(64, 3, name="even"), stock.Conv1D(64, 3, name="peaked"))
    even, peaked = (layer.kernel for layer in model.layers)
    even.assign(even * 1e-6)
    peaked.assign(peaked * 1e6 * (np.kron(np.eye(8), np.ones((8, 8))) + 0.01))
    _, rows = convert(model, 0.25, 8, scope="model")
    assert (rows["even"].density, rows["peaked"].density) == (0.375, 0.125)


def test_each_skip_has_its_reason():
    class Scaled(stock.Conv2D):
        pass

    sparse_already = layers.BlocksparseConv(ChannelMap.grouped(64, 64, 4), 1, name="sparse")
    model = stack(
        (5, 5, 3),
        stock.Conv2D(16, 1, name="stem"),
        stock.Conv2D(64, 1, name="one_tile"),
        *(stock.Conv2D(64, 1, name=name) for name in ("by_name", "by_layer")),
        keras.Sequential([stock.Conv2D(64, 1, name="in_excluded")], name="head"),
        stock.Conv2D(64, 1, name="[bold]pruned"),
        Scaled(64, 1, name="subclass"),
        stock.Conv2D(64, 1, lora_rank=2, name="lora"),
        sparse_already,
        stock.SpectralNormalization(stock.Conv2D(64, 1, name="wrapped")),
    )
    exclude = ["by_name", model.get_layer("by_layer"), "head"]
    sparse, report = sparsify(model, 0.25, exclude=exclude, verbose=False, return_report=True)
    assert {row.name: row.skipped for row in report.layers} == {
        "stem": "only 3 input channels",
        "one_tile": "no faster at this density and block size",
        **dict.fromkeys(["by_name", "by_layer", "in_excluded"], "excluded"),
        "[bold]pruned": None,
        "subclass": "a subclass, Scaled",
        "lora": "uses LoRA",
        "sparse": "already block-sparse",
        "wrapped": "inside a custom layer",
    }
    assert "[bold]pruned" in str(report) and "skipped: only 3 input channels" in str(report)
    model.get_layer("[bold]pruned").kernel.assign(sparse.get_layer("[bold]pruned").dense_kernel())
    assert_same_results(sparse, model)


def test_progress_and_the_report_are_shown_unless_silenced(capsys):
    model = stack((6, 64), stock.Conv1D(64, 3, name="conv"))
    sparsify(model, 0.25)
    shown = capsys.readouterr()
    assert "100%" in shown.err and "25.0%" in shown.out
    sparsify(model, 0.25, verbose=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"density": value}, "density must be") for value in (0, 25, -0.1, float("nan"), "0.5", True)),
        *(({"block": value}, "block") for value in (0, (1, 2, 3), 2.5)),
        ({"scope": "global"}, "scope must be"),
        ({"exclude": "typo"}, "exclude must hold.*'typo'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sparsify(stack((6, 64), stock.Conv1D(64, 3)), **options)


def test_a_kernel_that_is_not_finite_cannot_be_ranked():
    model = stack((6, 64), stock.Conv1D(64, 3, name="diverged"))
    model.layers[0].kernel.assign(model.layers[0].kernel * np.nan)
    with pytest.raises(ValueError, match=r"'diverged' cannot be pruned.*nan"):
        convert(model, 0.25)


def test_int8_blocks_are_refused():
    with pytest.raises(ValueError, match="export the model to ONNX"):
        sparsify(keras.Sequential([keras.Input((4, 4, 8)), keras.layers.Conv2D(8, 1)]), 0.5, "int8")
