"""`sparsify` on Dense layers, custom layers, subclassed models and block-sparse layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import densify, recover, sparsify
from tests.keras.helpers import assert_close, assert_same_results, data, randomised, sparse_layers, stack
from tests.keras.test_calibration import error_of, samples


@keras.saving.register_keras_serializable("tests")
class Unit(keras.Layer):
    """`quirk` is what keeps a graph from standing for it."""

    def __init__(self, quirk=None, **options):
        super().__init__(**options)
        self.quirk, self.norm = quirk, stock.BatchNormalization()
        self.parts, self.named = [stock.Conv1D(32, 3, padding="same")], {"mix": stock.Dense(32)}

    def build(self, shape):
        self.tail = keras.Sequential([keras.Input(shape[1:]), stock.Conv1D(32, 1), stock.ReLU()])
        self.scale = self.add_weight((), "ones") if self.quirk == "weight" else 1.0
        for part in (self.norm, self.parts[0], self.named["mix"]):
            part.build(shape)

    def call(self, x, training=None):
        y = self.norm(self.parts[0](x), training=False if self.quirk == "frozen" else training) + x
        y = tf.nn.relu(y) if self.quirk == "tensorflow" else keras.ops.relu(y)
        y = y * 2 if self.quirk == "mode" and training else y
        return self.tail(self.named["mix"](y)) * self.scale

    def get_config(self):
        return super().get_config() | {"quirk": self.quirk}


@keras.saving.register_keras_serializable("tests")
class Net(keras.Model):
    def __init__(self, quirk=None, **options):
        super().__init__(**options)
        self.first, self.unit = stock.SeparableConv1D(32, 3), Unit(quirk)

    def call(self, x, training=None):
        return self.unit(self.first(x), training=training)


def net(quirk=None):
    model = Net(quirk)
    model(np.zeros((2, 6, 32), "float32"))
    return randomised(model)


def with_zeros(model):
    """Three quarters of each kernel, so that pruning loses nothing."""
    for weight in model.weights:
        if weight.shape[-2:] == (32, 32):
            weight.assign(weight.numpy() * np.kron(np.eye(4), np.ones((8, 8))))
    return model


IMAGES = np.random.default_rng(0).standard_normal((3, 6, 32)).astype("float32")


@pytest.mark.parametrize("quirk", [None, "tensorflow", "mode", "frozen", "weight"])
def test_a_custom_layer_becomes_a_graph_only_if_that_does_the_same(quirk, tmp_path):
    dense = with_zeros(stack((6, 32), Unit(quirk)))
    sparse, report = sparsify(dense, 0.25, 8, fuse=True, verbose=False, return_report=True)
    assert [layer.channel_map.density for layer in sparse_layers(sparse)] == [0.25] * 3 and not sparse_layers(dense)
    assert isinstance(sparse.layers[0], Unit) == bool(quirk)
    assert report.flops_after == report.flops_before / 4 == 2 * 6 * 5 * 32 * 32 / 4
    assert_same_results(sparse, dense)
    assert_same_results(sparse, dense, training=True)
    sparse.save(tmp_path / "model.keras")
    assert_same_results(keras.saving.load_model(tmp_path / "model.keras"), dense)


def test_a_subclassed_model_keeps_its_class_and_trains_saves_and_exports(tmp_path):
    dense = with_zeros(net("tensorflow"))
    sparse = sparsify(dense, 0.25, 8, verbose=False)
    assert isinstance(sparse, Net) and len(sparse_layers(sparse)) == 5 and not sparse_layers(dense)
    assert sparse.count_params() < dense.count_params() / 3
    assert_same_results(sparse, dense, IMAGES)
    sparse.compile("adam", "mse")
    sparse.fit(IMAGES, IMAGES[:, 2:], verbose=0)
    sparse.save(tmp_path / "model.keras")
    sparse.export(tmp_path / "exported", verbose=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, Net) and loaded.optimizer.iterations == 1
    assert_same_results(loaded, sparse, IMAGES)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(IMAGES), sparse(IMAGES))
    assert sparsify(sparse, 0.125, 4, verbose=False).count_params() < 0.7 * sparse.count_params()


@pytest.mark.parametrize("quirk", [None, "tensorflow"])
def test_a_subclassed_model_is_calibrated_and_recovered(quirk):
    dense, like = net(quirk), stack((6, 32), stock.Identity())
    images, unseen = samples(like, 96), samples(like, seed=1)
    sparse, report = sparsify(dense, 0.6, calibration=images, verbose=False, return_report=True)
    assert report.flops_after <= 0.6 * report.flops_before
    assert error_of(sparse, dense, unseen) < error_of(sparsify(dense, 0.6, (1, 4), verbose=False), dense, unseen) / 3
    assert len(recover(sparse, dense, images, verbose=False).history["val_loss"]) == 2


@pytest.mark.parametrize("fuse", [False, True])
def test_inner_layers_keep_their_names_so_they_can_be_excluded(fuse):
    dense = net()
    kept, mix = dense.unit.parts[0], dense.unit.named["mix"]
    _, report = sparsify(dense, 0.25, 8, exclude=kept, fuse=fuse, verbose=False, return_report=True)
    densities = {row.name: row.density for row in report.layers}
    assert (densities[kept.name], densities[mix.name]) == (1, 0.25)


def test_a_custom_layer_that_reads_an_inner_kernel():
    class Reader(keras.Layer):
        def __init__(self, also_calls, **options):
            super().__init__(**options)
            self.also_calls, self.inner = also_calls, stock.Conv1D(32, 1)

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return tf.nn.conv1d(self.inner(x) if self.also_calls else x, self.inner.kernel, 1, "SAME")

    _, report = sparsify(stack((6, 32), Reader(False)), 0.25, 8, verbose=False, return_report=True)
    assert report.layers[0].skipped == "inside a custom layer"
    dense = with_zeros(stack((6, 32), Reader(True), stock.Conv1D(32, 1)))
    sparse, report = sparsify(dense, 0.25, 8, verbose=False, return_report=True)
    assert [row.skipped for row in report.layers] == ["excluded", None]
    assert_same_results(sparse, dense)


def test_a_wrapper_that_holds_its_layers_kernel_is_left_alone():
    dense = stack((6, 32), stock.SpectralNormalization(stock.Conv1D(32, 1)))
    sparse, report = sparsify(dense, 0.25, 8, verbose=False, return_report=True)
    assert report.layers[0].skipped == "inside a custom layer"
    assert_same_results(sparse, dense)


@pytest.mark.parametrize("shape", [(None, 32), (3, 4, 32), (2, 3, 2, 32)])
def test_dense_layers_on_images(shape):
    head = stock.Dense(32, name="head")
    pooled = stock.Lambda(lambda x: keras.ops.mean(x, range(1, len(shape))))
    dense = with_zeros(stack(shape, stock.Dense(32, "gelu", name="mix"), pooled, head))
    sparse = sparsify(dense, 0.25, 8, verbose=False)
    assert [(own.name, own.channel_map.density) for own in sparse_layers(sparse)] == [("mix", 0.25)]
    assert_same_results(sparse, dense)
    assert not sparse_layers(sparsify(dense, 0.25, 8, exclude="mix", verbose=False))


def test_a_dense_layer_that_passes_on_a_mask_stays():
    dense = stack((6, 32), stock.Masking(), stock.Dense(32), stock.Dense(32), stock.GlobalAveragePooling1D())
    sparse, report = sparsify(dense, 0.25, 8, verbose=False, return_report=True)
    assert "2 Dense layers" in str(report)
    assert_same_results(sparse, dense, IMAGES * (np.arange(6) < 4)[:, None])


@pytest.mark.parametrize("kind", [stock.Conv1D, stock.Conv1DTranspose])
def test_a_sparse_model_is_pruned_further(kind):
    half = sparsify(stack((6, 32), kind(32, 3), stock.BatchNormalization(), stock.ReLU()), 0.5, 4, verbose=False)
    quarter, report = sparsify(half, 0.25, 4, verbose=False, return_report=True)
    assert (quarter.layers[0].channel_map.density, report.flops_after * 2) == (0.25, report.flops_before)
    masked, kept = densify(half), np.asarray(quarter.layers[0].dense_kernel())
    assert np.square(kept).sum() > 0.5 * np.square(masked.layers[0].kernel).sum()
    masked.layers[0].kernel.assign(masked.layers[0].kernel * (kept != 0))
    assert_same_results(quarter, masked, data(half))
    assert sparsify(quarter, 0.5, 4, verbose=False).layers[0].channel_map == quarter.layers[0].channel_map


def test_methods_that_a_custom_layer_has_bound_run_its_new_layers():
    class Bound(keras.Layer):
        def __init__(self, depth=1, **kwargs):
            super().__init__(**kwargs)
            self.inner = Bound(depth - 1) if depth else stock.Conv1D(32, 1, groups=4, use_bias=False)
            self.run = self.convolve

        def build(self, input_shape):
            self.inner.build(input_shape)

        def convolve(self, inputs):
            return self.inner(inputs)

        def call(self, inputs):
            return self.run(inputs)

    model = stack((6, 32), Bound())
    sparse = sparsify(model, verbose=False)
    assert_same_results(sparse, model)
    layer = sparse.layers[0].inner.inner
    assert layer.channel_map.density == 0.25 and [own is layer.kernel for own in sparse.weights] == [True]
    layer.kernel.assign(2 * layer.kernel)
    assert_close(sparse(data(model)), 2 * model(data(model)))
