"""The layer works wherever `Conv2D` does: in wrappers, with LoRA, under rematerialisation and auto-clustering."""

import ctypes
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, BlocksparseDeconv, ChannelMap, densify, layers, sparsify
from tests.tensorflow.oracle import normal
from tests.tensorflow.processes import run_python

IMAGES, TARGETS = (normal(6, 5, 5, channels).astype(np.float32) for channels in (8, 6))
GROUPS = ChannelMap.grouped(8, 6, 2)
OVERLAPPING = ChannelMap([(range(6), range(4)), (range(4, 8), range(2, 6))])


def pair(channel_map=GROUPS, **options):
    """Our layer and Keras's, with the same weights."""
    ours = layers.BlocksparseConv(channel_map, 3, padding="same", **options)
    stock = keras.layers.Conv2D(6, 3, padding="same", **options)
    for layer in (ours, stock):
        layer.build(IMAGES.shape)
    stock.weights[0].assign(ours.dense_kernel())
    return ours, stock


def trained(model):
    model.compile("sgd", "mse")
    model.fit(IMAGES, TARGETS, batch_size=3, shuffle=False, verbose=0)
    return model


def alone(layer):
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])


@pytest.mark.parametrize("channel_map", [GROUPS, OVERLAPPING], ids=["groups", "overlapping"])
def test_spectral_normalization(tmp_path, channel_map):
    ours, stock = (alone(keras.layers.SpectralNormalization(layer, 3)) for layer in pair(channel_map))
    ours.layers[0].vector_u.assign(stock.layers[0].vector_u)
    np.testing.assert_allclose(ours(IMAGES, training=True), stock(IMAGES, training=True), atol=1e-5)
    trained(ours).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(IMAGES), ours(IMAGES))


def test_a_wrapper_of_the_users_own_sees_keras_layout():
    def normalise(layer):
        kernel = layer.kernel
        kernel.assign(kernel / keras.ops.sqrt(keras.ops.sum(kernel**2, axis=range(kernel.ndim - 1))))

    class UnitFilters(keras.layers.Wrapper):
        def call(self, inputs):
            normalise(self.layer)
            return self.layer(inputs)

    ours, stock = pair()
    np.testing.assert_allclose(UnitFilters(ours)(IMAGES), UnitFilters(stock)(IMAGES), atol=1e-5)
    assert ours.kernel.shape == (9 * GROUPS.pair_count,)


@pytest.mark.parametrize("channel_map", [GROUPS, OVERLAPPING], ids=["groups", "overlapping"])
def test_lora_is_that_of_conv2d_within_the_blocks(channel_map):
    ours, stock = pair(channel_map, lora_rank=2, lora_alpha=3)
    assert [weight.name for weight in ours.trainable_weights] == [weight.name for weight in stock.trainable_weights]
    for name in ("lora_kernel_a", "lora_kernel_b"):
        getattr(stock, name).assign(normal(*getattr(stock, name).shape))
        getattr(ours, name).assign(getattr(stock, name))
    mask = np.zeros((8, 6), np.float32)
    mask[channel_map.pair_channels()] = 1
    with tf.GradientTape(persistent=True) as tape:
        got, want = ours(IMAGES), tf.nn.conv2d(IMAGES, stock.kernel * mask, 1, "SAME") + stock.bias
    np.testing.assert_allclose(got, want, atol=1e-4)
    gradients = (tape.gradient(y, layer.trainable_weights, TARGETS) for y, layer in ((got, ours), (want, stock)))
    for own, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-3)


@pytest.mark.parametrize("kind", [layers.BlocksparseConv, layers.BlocksparseConvTranspose])
def test_lora_trains_saves_and_converts(tmp_path, kind):
    layer = kind(GROUPS, 3, padding="same")
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer, keras.layers.ReLU(), keras.layers.Identity()])
    frozen, before = layer.kernel, layer.kernel.numpy()
    layer.enable_lora(2)
    want = trained(model)(IMAGES)
    assert (frozen.numpy() == before).all() and (layer.kernel.numpy() != before).any()
    model.save(tmp_path / "model.keras")
    plain = keras.Sequential([keras.Input(IMAGES.shape[1:]), kind(GROUPS, 3, padding="same", activation="relu")])
    plain.load_weights(tmp_path / "model.keras")
    reloaded, fused = keras.saving.load_model(tmp_path / "model.keras"), sparsify(model, fuse=True, verbose=False)
    for other in (plain, reloaded, fused, densify(model)):
        np.testing.assert_allclose(other(IMAGES), want, atol=1e-5)
    assert len(fused.layers) == 2 and len(reloaded.trainable_weights) == len(fused.trainable_weights) == 3


def test_lora_is_refused_where_conv2d_refuses_it():
    with pytest.raises(ValueError, match="has no kernel yet"):
        layers.BlocksparseConv(GROUPS, 3).enable_lora(2)
    with pytest.raises(ValueError, match="kernel_constraint"):
        pair(kernel_constraint="non_neg")[0].enable_lora(2)
    with pytest.raises(ValueError, match="uses LoRA already"):
        pair(lora_rank=1)[0].enable_lora(2)


@pytest.mark.parametrize("mode", ["full", "list_of_layers", "larger_than", "activations"])
def test_a_rematerialised_layer_trains_as_a_plain_one(mode):
    def model_with(layer):
        inputs = keras.Input(IMAGES.shape[1:])
        return keras.Model(inputs, layer(inputs, residual=inputs[..., :6]))

    options = {"padding": "same", "activation": "relu", "name": "sparse"}
    with keras.RematScope(mode, output_size_threshold=1, layer_names=["sparse"]):
        layer = layers.BlocksparseConv(GROUPS, 3, **options)
    recomputed, plain = model_with(layer), model_with(layers.BlocksparseConv(GROUPS, 3, **options))
    plain.set_weights(recomputed.get_weights())
    for got, want in zip(trained(recomputed).get_weights(), trained(plain).get_weights(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


AUTO_CLUSTERING = """
import os
os.environ["TF_XLA_FLAGS"] = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1"
import blocksparse, keras, numpy as np, tensorflow as tf

# Importing the package is all that it takes to open its layers, even before Keras is imported.
config = {"channel_map": blocksparse.ChannelMap.grouped(4, 4, 2).to_config(), "kernel_size": 3, "padding": "same"}
layer = keras.saving.deserialize_keras_object(
    {"module": "blocksparse.layers._conv", "class_name": "BlocksparseConv", "config": config,
     "registered_name": "blocksparse>BlocksparseConv"}
)
images = tf.random.normal([5, 5, 4])
layer.build(images.shape)

def step(keep, axis):
    with tf.GradientTape() as tape:
        outputs = tf.tanh(layer(tf.exp(tf.boolean_mask(images, keep, axis=axis))))
    return [outputs, *tape.gradient(outputs, layer.trainable_weights)]

for axis in (0, 1):
    graph = tf.function(step)
    for keep in tf.constant([[1, 0, 1, 1, 0], [0, 0, 0, 1, 1]] * 2) > 0:
        for got, want in zip(graph(keep, axis), step(keep, axis)):
            np.testing.assert_allclose(got, want, atol=1e-4)
"""


def test_auto_clustering_after_a_boolean_mask_in_a_process_that_only_imports_the_package():
    run_python("-c", AUTO_CLUSTERING)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "reloaded"])
def test_direct_reaches_every_pass(tmp_path, mode):
    """Plain sums are zero exactly where the float64 ones are. A kernel of one sign gets them unasked."""
    rng, wide = np.random.default_rng(0), ChannelMap.grouped(32, 32, 1)
    images = tf.constant(rng.random((2, 14, 14, 32)) * (rng.random((2, 14, 14, 32)) < 0.001), tf.float32)

    def signs(algorithm, dtype, weights):
        layer = layers.BlocksparseConv(wide, 3, padding="same", algorithm=algorithm, dtype=dtype)
        model, own = keras.Sequential([keras.Input((14, 14, 32), dtype=dtype), layer]), tf.cast(images, dtype)
        layer.kernel.assign(np.resize(weights, layer.kernel.shape).astype(dtype))
        if mode == "reloaded":
            model.save(tmp_path / "model.keras")
            model = keras.saving.load_model(tmp_path / "model.keras")

        def passes(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = model(x)
            return [y, *tape.gradient(y, [x, model.weights[0]], x)]

        run = tf.function(passes, jit_compile=mode == "xla") if mode in ("graph", "xla") else passes
        return np.concatenate([np.sign(part).ravel() for part in run(own)])

    mixed = [1, -2, 3, -4, 5, -6, 7]
    want = signs("auto", "float64", mixed)
    np.testing.assert_array_equal(signs("direct", "float32", mixed), want)
    assert (signs("auto", "float32", mixed) != want).any()
    np.testing.assert_array_equal(signs("auto", "float32", [1]), signs("auto", "float64", [1]))


@pytest.mark.parametrize("kind", [BlocksparseConv, BlocksparseDeconv])
def test_direct_op_objects(kind):
    op = kind(ChannelMap.grouped(16, 16, 1), (3, 3), (28, 28), algorithm="direct")
    images = np.zeros((4, 16, 28, 28), np.float32)
    images[0, 0, 9, 9] = 0.1
    assert np.count_nonzero(op(np.abs(normal(op.sizeF)).astype(np.float32), images)) == 9 * 16
    with pytest.raises(ValueError, match='algorithm must be "auto" or "direct"'):
        kind(GROUPS, (3,), (5,), algorithm="fast")


def test_the_gradient_of_a_half_precision_bias_is_summed_in_float32():
    layer = layers.BlocksparseConv(ChannelMap.depthwise(2), 1, dtype="mixed_float16")
    with tf.GradientTape() as tape:
        outputs = layer(tf.ones([1, 100_000, 2]))
    assert tape.gradient(outputs, layer.bias).numpy().tolist() == [100_000] * 2


def test_a_tape_outlives_the_layer_that_it_watched():
    layer, images = pair(ChannelMap.shuffled(8, 6, 2))[0], tf.constant(IMAGES)
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = layer(images)
    want, gone = tf.nn.conv2d_transpose(TARGETS, layer.dense_kernel(), IMAGES.shape, 1), weakref.ref(layer)
    del layer
    gc.collect()
    assert gone() is None
    np.testing.assert_allclose(tape.gradient(outputs, images, TARGETS), want, atol=1e-5)


def test_an_eager_layers_tables_are_freed_with_it():
    class Usage(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Usage

    def bytes_in_use_after(seeds):
        for seed in seeds:
            layer = layers.BlocksparseConv(ChannelMap.random(512, 512, 4, 0.25, seed), 1)
            with tf.GradientTape() as tape:
                tape.watch(images := tf.ones([1, 2, 512]))
                outputs = layer(images)
            tape.gradient(outputs, [images, layer.kernel])
            layer(images)
        del layer, tape, outputs
        gc.collect()
        gc.collect()
        fields = mallinfo().fields
        return fields[4] + fields[7]  # mapped and on the heap

    start = bytes_in_use_after(range(2))
    # TensorFlow keeps its own record of each kernel, whatever the size of the map. The tables alone are over 1 MB.
    assert bytes_in_use_after(range(2, 12)) - start < 10 * 900_000
