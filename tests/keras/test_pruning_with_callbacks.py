"""Keras's own callbacks neither undo nor bypass pruning, in whichever order they are listed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks
from keras import layers as stock

from blocksparse import GradualPruning
from tests.keras.helpers import data
from tests.keras.test_gradual_pruning import compiled, density, fit
from tests.keras.training import check_best_is_at_the_target

either_order = pytest.mark.parametrize("order", [1, -1], ids=["pruner first", "pruner last"])


def small(optimizer="adam"):
    return compiled(stock.Conv1D(32, 1), optimizer=optimizer)


@pytest.mark.parametrize(
    ("order", "save_freq", "has_length"), [(1, "epoch", True), (-1, 1, True), (-1, "epoch", False)]
)
def test_the_best_weights_are_at_the_target(tmp_path, order, save_freq, has_length):
    check_best_is_at_the_target(tmp_path, order, save_freq, has_length)


def test_a_fit_too_short_for_best_weights_stops_before_its_first_step():
    model, stopping = small(), callbacks.EarlyStopping("loss", restore_best_weights=True)
    with pytest.raises(ValueError, match="EarlyStopping would find no best weights"):
        fit(model, stopping, GradualPruning(0.25, 4, end_epoch=4))
    assert model.optimizer.iterations == 0


def test_a_dense_fits_best_score_does_not_count_and_two_schedules_both_end(tmp_path):
    model = compiled(stock.Conv1D(32, 1, name="a"), stock.Conv1D(32, 1, name="b"))
    path = tmp_path / "best.weights.h5"
    saving = callbacks.ModelCheckpoint(path, "score", mode="min", save_best_only=True, save_weights_only=True)
    scoring = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=epoch))
    fit(model, scoring, saving, epochs=1)
    both = GradualPruning(0.25, 4, end_epoch=1, exclude="a"), GradualPruning(0.5, 4, end_epoch=2, exclude="b")
    fit(model, scoring, saving, *both)
    model.load_weights(path)
    assert [density(layer) for layer in model.layers] == [0.5, 0.25] and saving.best == 1


@either_order
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_checkpoint_between_steps_holds_pruned_weights_and_averages(tmp_path, order, steps_per_execution):
    model = small()
    model.compile(keras.optimizers.Adam(use_ema=True), "mse", steps_per_execution=steps_per_execution)
    saving = callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=2)
    fit(model, *[GradualPruning(0.25, 4, end_epoch=1), saving][::order], epochs=2)
    paths = list(tmp_path.iterdir())
    assert len(paths) >= 3
    for path in paths:
        wanted = 0.25 + 0.75 / 8 * path.name.startswith("1-2.")
        model.load_weights(path)
        assert density(model.layers[0]) == wanted
        model.optimizer.finalize_variable_values(model.trainable_weights)
        assert density(model.layers[0]) == wanted


@either_order
@pytest.mark.parametrize("has_length", [True, False])
def test_validation_on_averaged_weights_sees_them_pruned(order, has_length):
    model, seen = small(keras.optimizers.Adam(use_ema=True)), []

    class Watch(callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            seen.append(density(model.layers[0]))

    images = data(model, batch=8)
    batches = tf.data.Dataset.from_tensor_slices((images, images)).batch(4)
    batches = batches if has_length else batches.filter(lambda *_: True)
    pair = [GradualPruning(0.25, 4, end_epoch=1), callbacks.SwapEMAWeights(swap_on_epoch=True)][::order]
    model.fit(batches, epochs=2, verbose=0, shuffle=False, validation_data=(images, images), callbacks=[*pair, Watch()])
    assert seen == [0.25, 0.25] and density(model.layers[0]) == 0.25


class CrashError(Exception):
    pass


@pytest.mark.parametrize(
    ("order", "initial_epoch", "crash_epoch", "scope"),
    [(1, 0, 1, "layer"), (-1, 0, 3, "model"), (1, 0, 5, "layer"), (-1, 2, 4, "layer"), (1, 0, 8, "layer")],
)
def test_a_run_that_resumes_from_a_backup_keeps_its_schedule(tmp_path, order, initial_epoch, crash_epoch, scope):
    def run(seen, folder, crashes=False):
        model = small()

        def note(epoch, logs):
            if crashes and epoch == crash_epoch:
                raise CrashError
            seen.append(density(model.layers[0]))

        pair = [GradualPruning(0.25, 4, scope=scope), callbacks.BackupAndRestore(tmp_path / folder)][::order]
        fit(model, callbacks.LambdaCallback(on_epoch_end=note), *pair, epochs=9, initial_epoch=initial_epoch)

    whole, broken = [], []
    run(whole, "whole")
    with pytest.raises(CrashError):
        run(broken, "broken", crashes=True)
    run(broken, "broken")
    assert broken == whole and whole[-1] == 0.25


def test_a_fit_that_fails_leaves_nothing_on_the_model():
    def crash(batch, logs):
        raise CrashError

    model = small()
    with pytest.raises(CrashError):
        fit(model, callbacks.LambdaCallback(on_train_batch_end=crash), GradualPruning(0.25, 4, end_epoch=0))
    assert density(model.layers[0]) == 0.25
    fit(model, epochs=1)
    assert density(model.layers[0]) == 1


def test_a_loop_of_the_users_own():
    model = small()
    hooks = callbacks.CallbackList([GradualPruning(0.25, 4)], model=model, epochs=3, steps=1)
    hooks.on_train_begin()
    for epoch in range(3):
        hooks.on_epoch_begin(epoch)
        hooks.on_train_batch_begin(0)
        model.layers[0].kernel.assign_add(np.full((1, 32, 32), 1e-3))
        hooks.on_train_batch_end(0)
        hooks.on_epoch_end(epoch)
    hooks.on_train_end()
    assert density(model.layers[0]) == 0.25 and model.train_function is None


def test_it_runs_first_from_within_a_nested_list():
    model, seen = small(), []
    watch = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(density(model.layers[0])))
    fit(model, watch, callbacks.CallbackList([GradualPruning(0.25, 4, end_epoch=0)]), epochs=1)
    assert seen == [0.25] * 4


def test_weights_that_a_later_callback_restores_are_an_error():
    model = small()
    weights = model.get_weights()
    restore = callbacks.LambdaCallback(on_train_end=lambda _: model.set_weights(weights))
    with pytest.raises(RuntimeError, match="restored weights from before"):
        fit(model, GradualPruning(0.25, 4), restore)
