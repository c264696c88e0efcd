"""Checks, on any back end, that compiled steps follow `PruneAndRegrow`'s moves without being traced again."""

import keras
import numpy as np

from blocksparse import ChannelMap, PruneAndRegrow
from blocksparse.layers import BlocksparseConv

IMAGES, TARGETS = np.random.default_rng(0).standard_normal((2, 40, 6, 16)).astype("float32")


def trained(**options):
    """Its losses, its last outputs, and how often Python ran its layer outside the updates."""
    keras.utils.set_random_seed(0)
    # The second layer needs the gradient of its inputs.
    first, last = (BlocksparseConv(ChannelMap.random(16, 16, 4, 0.5, seed), 3, padding="same") for seed in (0, 1))
    model, calls, call = keras.Sequential([keras.Input((6, 16)), first, last]), [], last.call
    model.compile(keras.optimizers.SGD(0.3), "mse", **options)
    settings = {"batch_size": 8, "validation_split": 0.2, "shuffle": False, "verbose": 0}
    model.fit(IMAGES, TARGETS, **settings)
    _held = model.train_function, model.test_function  # their traces have the first blocks
    callback = PruneAndRegrow(0.9, end_epoch=3, updates=4)
    last.call = lambda x, **named: calls.append(len(callback.moved)) or call(x, **named)

    def look(epoch, logs):
        logs["evaluated"] = model.evaluate(IMAGES, TARGETS, 8, verbose=0)
        logs["predicted"] = model.predict(IMAGES, 8, verbose=0).std()

    watchers = [keras.callbacks.LambdaCallback(on_epoch_end=look), callback]
    history = model.fit(IMAGES, TARGETS, epochs=4, callbacks=watchers, validation_freq=2, **settings).history
    assert all(callback.moved[:3])
    # The first epoch ends between the first two moves, and each update runs the layer once.
    late_calls = sum(moves > 1 for moves in calls) - (len(callback.moved) - 2)
    return np.concatenate(list(history.values())), model.predict(IMAGES, verbose=0), late_calls


def check_compiled_against_eager(**options):
    (*got, late_traces), (*want, late_steps) = trained(**options), trained(run_eagerly=True)
    for own, wanted in zip(got, want, strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-3)
    assert late_traces == 0 < late_steps
