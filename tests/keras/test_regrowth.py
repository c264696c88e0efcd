"""`PruneAndRegrow`, on teachers whose blocks the student has to find."""

import keras
import numpy as np
import pytest
from keras import callbacks

from blocksparse import ChannelMap, PruneAndRegrow, densify
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from blocksparse.pruning._regrowth import carried, grid_of, regrown
from blocksparse.pruning._tiles import held_pairs
from tests.keras.helpers import assert_close
from tests.keras.moves import check_compiled_against_eager

WANTED, WRONG = (ChannelMap.from_mask(np.roll(np.eye(4) + np.eye(4)[[1, 0, 3, 2]], by, 0), 4) for by in (0, 2))
IMAGES = np.random.default_rng(0).standard_normal((256, 6, 16)).astype("float32")


def student(channel_map=WRONG, kind=BlocksparseConv, optimizer=None, **options):
    keras.utils.set_random_seed(1 if channel_map is WRONG else 2)
    model = keras.Sequential([keras.Input((6, 16)), kind(channel_map, 3, padding="same", name="layer")])
    model.compile(optimizer or keras.optimizers.Adam(0.03), "mse", **options)
    return model


def fit(model, *extra, epochs=4, kind=BlocksparseConv, **options):
    targets = np.asarray(student(WANTED, kind)(IMAGES))
    return model.fit(IMAGES, targets, 16, epochs, verbose=0, callbacks=list(extra), shuffle=False, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BlocksparseConv, {}),
        (BlocksparseConvTranspose, {"steps_per_execution": 2}),
    ],
)
def test_it_finds_the_teachers_blocks_and_every_function_follows(kind, options, tmp_path):
    model = student(kind=kind, **options)
    model.predict(IMAGES[:2], verbose=0)
    history = fit(model, PruneAndRegrow(0.5, end_epoch=4), kind=kind, epochs=6, validation_split=0.25).history
    assert held_pairs(model.layers[0].channel_map)[held_pairs(WANTED)].mean() >= 0.75  # of none at first
    assert history["val_loss"][-1] < np.var(student(WANTED, kind)(IMAGES)) / 3
    want = densify(model)(IMAGES[:2])
    model.save(tmp_path / "model.keras")
    for own in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert_close(own.predict(IMAGES[:2], verbose=0), want)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_moves_trace_nothing_again(jit_compile):
    check_compiled_against_eager(jit_compile=jit_compile)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(0.01, use_ema=True),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.9)),
    ],
)
def test_it_trains_as_a_masked_dense_layer_does_so_the_optimizers_state_follows(optimizer):
    model, maps = student(optimizer=optimizer()), []
    twin = densify(model)
    twin.compile(optimizer(), "mse")
    note = callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: maps.append(model.layers[0].channel_map))
    fit(model, PruneAndRegrow(updates=3), note, epochs=1)
    assert len(set(maps)) > 2

    def mask(step, logs=None):
        for variable in (*twin.weights, *twin.optimizer.variables):
            if variable.ndim == 3:
                variable.assign(variable * held_pairs(maps[step]))

    def move(step, logs=None):
        old = held_pairs(maps[max(step - 1, 0)])
        for variable in twin.optimizer.variables:
            if variable.ndim == 3 and "velocity" in variable.name:
                variable.assign(np.where(old, variable, variable.numpy()[:, old].mean()))
        mask(step)

    fit(twin, callbacks.LambdaCallback(on_train_batch_begin=move, on_train_batch_end=mask), epochs=1)
    assert_close(model.layers[0].dense_kernel(), twin.layers[0].kernel, 1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_restored_weights_get_their_own_blocks(order, tmp_path):
    model, outputs = student(), []
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: outputs.append(np.asarray(model(IMAGES[:2]))))
    first = callbacks.EarlyStopping("loss", patience=9, mode="max", restore_best_weights=True)
    saver = callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.weights.h5"), save_weights_only=True)
    fit(model, *[first, saver, note, PruneAndRegrow()][::order], epochs=3)
    assert_close(model.predict(IMAGES[:2], verbose=0), outputs[0])
    model.load_weights(tmp_path / "3.weights.h5")
    assert_close(model.predict(IMAGES[:2], verbose=0), outputs[2])
    with pytest.raises(ValueError, match="another channel map"):
        student().load_weights(tmp_path / "3.weights.h5")


def test_an_interrupted_run_carries_on_with_its_blocks(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def both():
        return PruneAndRegrow(updates=4, end_epoch=3), callbacks.BackupAndRestore(tmp_path / "backup")

    whole, resumed = student(), student()
    fit(whole, *both())
    with pytest.raises(KeyboardInterrupt):
        fit(student(), *both(), callbacks.LambdaCallback(on_epoch_begin=interrupt))
    fit(resumed, *both())
    assert resumed.layers[0].channel_map == whole.layers[0].channel_map
    assert_close(resumed(IMAGES[:2]), whole(IMAGES[:2]))


def test_blocks_go_on_moving_after_a_callback_has_loaded_others(tmp_path):
    model, callback, file = student(), PruneAndRegrow(updates=4, end_epoch=3), tmp_path / "first.weights.h5"
    rewind = callbacks.LambdaCallback(
        on_train_begin=lambda logs: model.save_weights(file),
        on_epoch_end=lambda epoch, logs: epoch or model.load_weights(file),
    )
    fit(model, callback, rewind)
    assert len(callback.moved) == 4
    assert_close(model.predict(IMAGES[:2], verbose=0), densify(model)(IMAGES[:2]))


def test_what_cannot_move_is_an_error():
    with pytest.raises(ValueError, match=r"hold the same pair.*exclude it"):
        fit(student(ChannelMap([(range(8), range(8))] * 2, 16, 16)), PruneAndRegrow())
    with pytest.raises(ValueError, match="no trainable layer with blocks to move"):
        fit(student(ChannelMap.depthwise(16)), PruneAndRegrow())
    with pytest.raises(ValueError, match="fraction must be a number above 0"):
        PruneAndRegrow(0)


@pytest.mark.parametrize("seed", range(12))
def test_a_move_keeps_the_size_the_outputs_and_the_weights_that_stay(seed):
    rng = np.random.default_rng(seed)
    channels, block = rng.integers(20, 40, 2), rng.choice([1, 3, 4], 2)
    mask = rng.random(-(-channels // block)) < 0.4
    old = ChannelMap.from_mask(mask, block, *channels)
    old = ChannelMap.from_kernel(held_pairs(old)[None]) if seed % 3 == 0 else old
    weights, gradients = rng.random(channels) * held_pairs(old), rng.random(channels)
    new = regrown(old, grid_of(old), weights, gradients, 0.3)
    assert new != old and new.pair_count == old.pair_count and (new.fan_in > 0)[old.fan_in > 0].all()
    np.testing.assert_array_equal(carried(weights[old.pair_channels()], old, new), weights[new.pair_channels()])


def test_without_a_signal_blocks_spread_over_the_channels_rather_than_crowd_on_loud_ones():
    rng, own = np.random.default_rng(0), ChannelMap.random(64, 64, 4, density=0.25, seed=0)
    tiles, loudness = grid_of(own), np.repeat(np.geomspace(1, 3, 16), 4)[:, None]
    for _ in range(8):
        own = regrown(own, tiles, rng.random((64, 64)) * held_pairs(own), rng.random((64, 64)) * loudness, 0.3)
    assert own.fan_out.min() >= 4 and own.fan_out.max() <= 32
