"""Checks, on any back end, of pruning and converting models as people train them."""

import itertools
import warnings

import keras
import numpy as np
from keras import callbacks
from keras import layers as stock

from blocksparse import GradualPruning, sparsify
from blocksparse.layers import BlocksparseConv

IMAGES = np.random.default_rng(0).standard_normal((8, 6, 32)).astype("float32")


def density(layer):
    return np.mean(layer.kernel.numpy() != 0)


def assert_alike(got, want):
    got, want = (keras.ops.convert_to_numpy(own(IMAGES)) for own in (got, want))
    np.testing.assert_allclose(got, want, atol=1e-4)


def check_best_is_at_the_target(folder, order=-1, save_freq="epoch", has_length=True):
    """The score worsens with every step, so the best weights are the first that count."""
    model, seen, steps = keras.Sequential([keras.Input((6, 32)), stock.Conv1D(32, 1)]), [], itertools.count()
    model.compile("adam", "mse")

    class Score(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            logs["score"] = next(steps)

        def on_epoch_end(self, epoch, logs=None):
            logs["score"] = next(steps)
            seen.append(self.model.get_weights()[0])

    stopping = callbacks.EarlyStopping("score", mode="min", patience=1, restore_best_weights=True)
    options = {"mode": "min", "save_best_only": True, "save_weights_only": True, "save_freq": save_freq}
    saving = callbacks.ModelCheckpoint(folder / "best-{epoch}.weights.h5", "score", **options)
    others = [GradualPruning(0.25, 4, end_epoch=3), stopping, saving][::order]
    data = {"x": IMAGES, "y": IMAGES, "batch_size": 4}
    if not has_length:
        import tensorflow as tf

        data = {"x": tf.data.Dataset.from_tensor_slices((IMAGES, IMAGES)).batch(4).filter(lambda *_: True)}
    model.fit(**data, epochs=9, shuffle=False, verbose=0, callbacks=[Score(), *others])
    at_target = [kernel for kernel in seen if np.mean(kernel != 0) == 0.25]
    assert len(at_target) == 2 < len(seen)
    np.testing.assert_array_equal(model.get_weights()[0], at_target[0])
    (path,) = folder.glob("best-*.weights.h5")
    model.load_weights(path)
    path.unlink()
    assert density(model.layers[0]) == 0.25 and stopping.start_from_epoch == 0


class Holding:
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = stock.Conv1D(32, 1)

    def build(self, input_shape):
        self.inner.build(input_shape)

    def call(self, inputs):
        return self.inner(inputs) + inputs


class Unit(Holding, keras.Layer):
    pass


class Network(Holding, keras.Model):
    pass


class Chain(keras.Sequential):
    pass


def check_pruning_within(kind):
    holder = Network() if kind == "model" else Unit()
    model = holder if kind == "model" else {"layer": keras.Sequential, "sequential": Chain}[kind]([holder])
    model(IMAGES)
    model.compile("adam", "mse")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "GradualPruning")
        model.fit(IMAGES, IMAGES, 4, 2, verbose=0, callbacks=[GradualPruning(0.25, 4)])
    assert density(holder.inner) == 0.25
    sparse = sparsify(model, block=4, verbose=False)
    assert (sparse if kind == "model" else sparse.layers[0]).inner.channel_map.density == 0.25
    assert_alike(sparse, model)


class Trainer(keras.Model):
    def __init__(self, *args, factor=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor, self.seen = factor, keras.metrics.Sum(name="seen")
        self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        self.seen.update_state(self.factor)
        return keras.ops.mean((y_pred + self.offset - y) ** 2)


def check_a_trainer_stays_one():
    inputs = keras.Input((6, 32))
    model = Trainer(inputs, stock.Conv1D(32, 1, groups=4)(inputs), factor=3.0)
    model.compile("sgd")
    model.fit(IMAGES, IMAGES + 1, 4, verbose=0)
    before = model.get_weights()
    sparse = sparsify(model, verbose=False)
    assert type(sparse) is Trainer and type(sparse.layers[1]) is BlocksparseConv and not sparse.compiled
    assert_alike(sparse, model)
    offset = sparse.offset.numpy()
    assert offset == model.offset.numpy() != 0
    sparse.compile("sgd")
    assert sparse.fit(IMAGES, IMAGES + 1, 2, verbose=0).history["seen"] == [12]
    assert sparse.offset.numpy() > offset and model.seen.result() == 6
    assert all(map(np.array_equal, before, model.get_weights()))
