"""The callback's schedule, and that what it leaves converts without loss."""

from itertools import pairwise

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import GradualPruning, sparsify
from tests.keras.helpers import assert_same_results, data, sparse_layers, stack
from tests.keras.training import check_pruning_within


def compiled(*parts, optimizer="adam"):
    model = stack((6, 32), *parts)
    model.compile(optimizer, "mse")
    return model


def fit(model, *callbacks, epochs=3, **options):
    images = data(model, batch=16)
    targets = np.random.default_rng(2).standard_normal((16, *model.output_shape[1:]))
    model.fit(images, targets, batch_size=4, epochs=epochs, verbose=0, callbacks=list(callbacks), **options)


def density(layer):
    return np.mean(layer.kernel.numpy() != 0)


def test_the_schedule_is_cubic_and_no_block_comes_back():
    model, seen = compiled(stock.Conv1D(64, 3)), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.layers[0].kernel.numpy() != 0))
    fit(model, GradualPruning(0.25, 4, start_epoch=1, end_epoch=5, updates=8), watch, epochs=6)
    wanted = [0.25 + 0.75 * left**3 for left in (1, 0.75, 0.5, 0.25, 0, 0)]
    assert [mask.mean() for mask in seen] == pytest.approx(wanted, abs=1 / 128)
    assert not any((after & ~before).any() for before, after in pairwise(seen))


@pytest.mark.parametrize("scope", ["layer", "model"])
def test_the_result_converts_without_loss(scope):
    optimizer = keras.optimizers.AdamW(0.01, use_ema=True)
    parts = (
        stock.Conv1D(44, 3),
        stock.BatchNormalization(),
        stock.Conv1DTranspose(64, 2, 2),
        stock.Conv1D(64, 1, groups=2),
    )
    model = compiled(
        *parts, stock.Conv1D(32, 1, name="head"), stock.Conv1D(32, 1, trainable=False), optimizer=optimizer
    )
    fit(model, GradualPruning(0.25, (4, 8), scope=scope, exclude="head"))
    sparse = sparsify(model, verbose=False)
    maps = [layer.channel_map for layer in sparse_layers(sparse)]
    assert len(maps) == 3 and all(channel_map.fan_in.min() > 0 for channel_map in maps)
    assert sum(layer.kernel.shape[0] for layer in sparse_layers(sparse)) == pytest.approx(
        0.25 * (32 * 44 * 3 + 44 * 64 * 2 + 64 * 64), rel=0.04
    )
    assert density(model.layers[-1]) == density(model.layers[-2]) == 1
    assert_same_results(sparse, model)


def test_a_dataset_of_unknown_length_is_pruned_between_epochs():
    model = compiled(stock.Conv1D(32, 1))
    images = data(model, batch=8)
    batches = tf.data.Dataset.from_tensor_slices((images, images)).batch(4).filter(lambda *_: True)
    model.fit(batches, epochs=3, verbose=0, shuffle=False, callbacks=[GradualPruning(0.25, 8)])
    assert density(model.layers[0]) == 0.25


@pytest.mark.parametrize("further", [{"initial_epoch": 2, "epochs": 4}, {"epochs": 2}])
def test_a_fit_that_ends_early_warns_and_a_further_one_carries_on(further):
    model, pruning = compiled(stock.Conv1D(32, 1)), GradualPruning(0.25, 4, end_epoch=4)
    with pytest.warns(UserWarning, match="50% of the way"):
        fit(model, pruning, epochs=2)
    assert 0.25 < density(model.layers[0]) < 0.5
    fit(model, pruning, **further)
    assert density(model.layers[0]) == 0.25


def test_a_new_callback_keeps_the_zeros_of_an_earlier_one():
    model = compiled(stock.Conv1D(32, 1))
    fit(model, GradualPruning(0.5, 4))
    is_zero = model.layers[0].kernel.numpy() == 0
    for target in (0.5, 0.25):
        fit(model, GradualPruning(target, 4))
        assert density(model.layers[0]) == target and not model.layers[0].kernel.numpy()[is_zero].any()


def test_a_layer_that_is_unfrozen_between_fits_is_pruned_too():
    model, pruning = compiled(stock.Conv1D(32, 1, trainable=False), stock.Conv1D(32, 1)), GradualPruning(0.25, 4)
    fit(model, pruning)
    model.layers[0].trainable = True
    model.compile("adam", "mse")
    fit(model, pruning)
    assert [density(layer) for layer in model.layers] == [0.25, 0.25]


def test_averaged_weights_are_pruned_too():
    model, seen = compiled(stock.Conv1D(32, 1), optimizer=keras.optimizers.Adam(use_ema=True)), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(density(model.layers[0])))
    fit(model, GradualPruning(0.25, 4), keras.callbacks.SwapEMAWeights(swap_on_epoch=True), watch)
    assert seen[-1] == density(model.layers[0]) == 0.25


def test_a_subclass_with_a_graph_can_be_pruned():
    class Trainer(keras.Model):
        pass

    inputs, layer = keras.Input((6, 32)), stock.SeparableConv1D(32, 3)
    model = Trainer(inputs, layer(inputs))
    model.compile("adam", "mse")
    fit(model, GradualPruning(0.25, 4))
    assert np.mean(layer.pointwise_kernel.numpy() != 0) == 0.25


@pytest.mark.parametrize("kind", ["layer", "model", "sequential"])
def test_layers_inside_custom_ones_are_pruned(kind):
    check_pruning_within(kind)


def test_it_is_an_error_if_nothing_is_pruned_or_its_work_is_undone():
    model = compiled(stock.Conv1D(32, 1))
    with pytest.raises(ValueError, match="no trainable layer would gain"):
        fit(model, GradualPruning(0.25, block=1, start_epoch=1))
    assert model.optimizer.iterations == 0
    weights = model.get_weights()
    restore = keras.callbacks.LambdaCallback(on_train_end=lambda _: model.set_weights(weights))
    with pytest.raises(RuntimeError, match="restored weights from before"):
        fit(model, restore, GradualPruning(0.25, 4))


def test_bad_schedules():
    with pytest.raises(ValueError, match="end_epoch must be an integer from 3"):
        GradualPruning(0.25, start_epoch=3, end_epoch=2)
    with pytest.raises(ValueError, match="start_epoch must be less than fit's epochs, 3, got 3"):
        fit(compiled(stock.Conv1D(32, 1)), GradualPruning(0.25, start_epoch=3))
