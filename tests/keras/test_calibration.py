"""`sparsify(calibration=...)` and `recover`, on small networks whose inputs are correlated, as real ones are."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import recover, sparsify
from blocksparse.pruning import _allocation
from tests.keras.helpers import assert_close, randomised, sparse_layers, stack


def samples(model, count=48, seed=0, rank=4):
    """Their channels are mixtures of a few."""
    *size, channels = (own or 7 for own in model.inputs[0].shape[1:])
    mixing = np.random.default_rng(9).standard_normal((rank, channels))
    return (np.random.default_rng(seed).standard_normal((count, *size, rank)) @ mixing + 1).astype("float32")


def error_of(sparse, dense, images):
    want = np.asarray(dense(images))
    return np.sqrt(np.square(np.asarray(sparse(images)) - want).mean()) / want.std()


@pytest.fixture(scope="module")
def residual():
    def unit(x, filters, size, name, strides=1):
        return stock.BatchNormalization()(stock.Conv2D(filters, size, strides, "same", use_bias=False, name=name)(x))

    x = keras.Input((8, 8, 16))
    branch = unit(stock.ReLU()(unit(x, 16, 3, "first", 2)), 32, 1, "second")
    inner = keras.Sequential([keras.Input((4, 4, 32)), stock.Conv2D(16, 1, name="nested")])
    y = inner(stock.ReLU()(branch + unit(x, 32, 1, "shortcut", 2)))
    return randomised(keras.Model(x, stock.Flatten()(y)))


@pytest.fixture(scope="module")
def calibrated(residual):
    before = residual.get_weights()
    result = sparsify(residual, 0.5, calibration=samples(residual), verbose=False, return_report=True)
    assert all(map(np.array_equal, before, residual.get_weights()))
    return result


def test_it_keeps_far_more_than_pruning_by_size_does_and_says_how_much(residual, calibrated, tmp_path):
    (sparse, report), unseen = calibrated, samples(residual, seed=1)
    plain, plain_report = sparsify(residual, 0.5, (1, 4), verbose=False, return_report=True)
    assert error_of(sparse, residual, unseen) < error_of(plain, residual, unseen) / 3
    assert 0.47 < report.flops_after / report.flops_before <= 0.5
    assert len({row.density for row in report.layers}) > 1 and len(sparse_layers(sparse)) >= 3
    held_out = samples(residual)[7::8]
    assert report.measured.output_change == pytest.approx(error_of(sparse, residual, held_out), rel=1e-3)
    assert "On 6 held-out samples" in str(report) and "ruined" not in str(report) and "ruined" in str(plain_report)
    report.plot(tmp_path / "layers.png")
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("misleads", [False, True])
def test_deep_pruning_keeps_the_better_of_its_spread_and_one_density_for_all(misleads, monkeypatch):
    x = keras.Input((4, 4, 32))
    loud, quiet = (stock.Conv2D(32, 1)(x) for _ in range(2))
    model = randomised(keras.Model(x, keras.ops.concatenate([loud, quiet * (1 if misleads else 0.01)], -1)))
    images, unseen = samples(model, rank=8), samples(model, seed=1, rank=8)
    if misleads:
        uneven = [(density, _allocation.Shape((1, 4), True)) for density in (0.45, 0.05)]
        monkeypatch.setattr(_allocation, "spread", lambda layers, density: uneven)
    found, even = (
        error_of(sparsify(model, 0.25, calibration=images, scope=scope, verbose=False), model, unseen)
        for scope in ("model", "layer")
    )
    assert found == pytest.approx(even, rel=1e-3) if misleads else found < 0.9 * even


def test_a_fused_models_layers_are_given_densities_by_their_own_names(residual):
    fused = sparsify(residual, fuse=True, verbose=False)
    wanted = {"first": 0.5, "second": 0.25}
    sparse = sparsify(fused, wanted, calibration=samples(residual), verbose=False)
    found = [sparse.get_layer(f"{name}_convolution").channel_map.density for name in wanted]
    assert found == pytest.approx(list(wanted.values()), abs=0.02)


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((9, 8, 16), lambda: stock.Conv2D(8, (3, 2), 2, "same")),
        ((9, 8, 16), lambda: stock.Conv2D(8, 2, dilation_rate=(2, 3), use_bias=False)),
        ((None, 16), lambda: stock.Conv1D(6, 3, padding="causal", dilation_rate=2)),
        ((3, 4, 5, 16), lambda: stock.Conv3D(8, 2, padding="same")),
    ],
)
def test_inputs_that_others_repeat_can_go_without_loss(shape, layer):
    model = stack(shape, layer())
    sparse = sparsify(model, 0.5, calibration=samples(model, 160, rank=2), scope="layer", verbose=False)
    assert sparse.layers[0].channel_map.density == pytest.approx(0.5, abs=0.05)
    assert error_of(sparse, model, samples(model, seed=1, rank=2)) < 0.05


@pytest.mark.parametrize("size", [1, 3])
def test_outputs_that_read_the_same_inputs_share_blocks_wherever_they_lie(size):
    model, rng = stack((6, 32), stock.Conv1D(16, size, activation="relu"), stock.Conv1D(8, 1)), np.random.default_rng(0)
    first = model.layers[0]
    first.kernel.assign(first.kernel * (np.arange(32)[:, None] % 4 == rng.permutation(16) % 4))
    images, errors = rng.standard_normal((256, 6, 32), np.float32), []
    for regroup in (True, False):
        sparse = sparsify(model, {first.name: 0.25}, calibration=images, regroup=regroup, verbose=False)
        errors.append(error_of(sparse, model, rng.standard_normal((32, 6, 32), np.float32)))
    assert errors[0] < errors[1] / 20


def test_every_kind_of_source_gives_the_same_model():
    model = stack((4, 16), stock.Conv1D(8, 1))
    images = samples(model, 512)
    labels = np.zeros(len(images))
    endless = itertools.cycle(np.split(images, 16))
    sources = images, (images, labels), tf.data.Dataset.from_tensor_slices((images, labels)).batch(100), endless
    first, *others = (sparsify(model, {model.layers[0].name: 0.25}, calibration=own, verbose=False) for own in sources)
    for other in others:
        assert_close(other(images), first(images), 1e-6)


def test_what_is_left_alone_has_its_reason():
    parts = (
        stock.Conv1D(16, 1, name="kept"),
        stock.Conv1DTranspose(16, 2, name="up"),
        stock.Conv1D(16, 1, name="pruned"),
    )
    model = stack((4, 16), *parts)
    _, report = sparsify(model, 0.8, calibration=samples(model), exclude=parts[0], verbose=False, return_report=True)
    assert [row.skipped for row in report.layers] == [
        "excluded",
        "calibration takes only plain convolutions without groups",
        None,
    ]


def test_a_density_for_each_layer():
    model = stack((4, 32), *(stock.Conv1D(32, 1, name=name) for name in "abc"))
    _, report = sparsify(model, {"a": 0.25, "c": 0.5}, 4, verbose=False, return_report=True)
    assert [row.density for row in report.layers] == [0.25, 1, 0.5]
    with pytest.raises(ValueError, match=r"density must name convolutions that can be pruned, got \['d'\]"):
        sparsify(model, {"d": 0.5})


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (np.zeros((0, 4, 16)), ValueError, "at least 8 samples, and better a few hundred, got 0"),
        ([], ValueError, "got 0"),
        (np.zeros((9, 16, 4)), ValueError, r"batches of shape \(None, 4, 16\), got \(\d+, 16, 4\)"),
        (list(np.zeros((9, 5, 16))), ValueError, r"batches of shape \(None, 4, 16\), got \(5, 16\)"),
        (np.zeros((16, 4, 16)), ValueError, "are all zero"),
        (np.ones((16, 4, 16)), ValueError, "are all alike"),
        (np.where(np.arange(12) == 10, np.nan, np.zeros((16, 4, 12))).T, ValueError, "sample 10 of .* holds a NaN"),
        (["a.jpg"] * 9, ValueError, "batches of numbers, got str"),
        ("images/", TypeError, "an array of samples or an iterable of batches, got str"),
    ],
)
def test_bad_samples_are_refused_before_the_work(given, error, message):
    model, other = (stack((4, 16), stock.Conv1D(8, 1)) for _ in range(2))
    with pytest.raises(error, match=message):
        sparsify(model, 0.5, calibration=given)
    with pytest.raises(error, match=message.replace("a few hundred", "thousands")):
        recover(model, other, given)


@pytest.mark.parametrize("as_batches", [False, True])
def test_recovery_brings_a_pruned_model_nearer(residual, as_batches):
    sparse, images, unseen = (
        sparsify(residual, 0.5, 4, fuse=True, verbose=False),
        samples(residual, 512),
        samples(residual, seed=1),
    )
    before = error_of(sparse, residual, unseen)
    data = np.split(images, 32) if as_batches else images
    history = recover(sparse, residual, data, epochs=3, batch_size=16, learning_rate=0.02, verbose=False).history
    assert error_of(sparse, residual, unseen) < before / 2
    assert (len(history["loss"]), len(history["val_loss"])) == (3, 4)


def test_recovery_does_not_depend_on_the_scale_of_the_weights():
    def recovered(scale):
        dense = stack((4, 16), *(stock.Conv1D(16, 1, use_bias=False) for _ in range(2)))
        rng = np.random.default_rng(0)
        dense.set_weights([rng.standard_normal((1, 16, 16)) / 4 * own for own in (scale, 1 / scale)])
        sparse = sparsify(dense, 0.5, 4, regroup=False, verbose=False)
        return recover(sparse, dense, samples(dense, 512), 2, batch_size=16, verbose=False).history["val_loss"]

    errors = recovered(1)
    assert errors[-1] < 0.9 * errors[0]
    np.testing.assert_allclose(recovered(64), errors, rtol=0.01)


def test_recovery_never_leaves_a_model_worse(residual, calibrated, capsys):
    sparse, _ = calibrated
    before = sparse.get_weights()
    recover(sparse, residual, samples(residual), learning_rate=100)
    assert all(map(np.array_equal, before, sparse.get_weights()))
    assert "the model is unchanged" in capsys.readouterr().out


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("use_bias", [False, True])
def test_outputs_keep_their_means(use_bias, fuse):
    layers = stock.Conv2D(32, 1, use_bias=use_bias), stock.BatchNormalization()
    model = randomised(keras.Sequential([keras.Input((6, 6, 32)), *layers]))
    images, before = samples(model, rank=32) + 100, model.get_weights()
    sparse = sparsify(model, 0.5, calibration=images, fuse=fuse, verbose=False)
    got, want = (np.asarray(own(images)).reshape(-1, 32) for own in (sparse, model))
    assert sparse_layers(sparse) and all(map(np.array_equal, before, model.get_weights()))
    np.testing.assert_array_less(np.abs((got - want).mean(axis=0)), 0.05 * want.std(axis=0))
