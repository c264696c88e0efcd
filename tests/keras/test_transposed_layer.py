"""`layers.BlocksparseConvTranspose` against Keras's own layers, and against a loop that scatters each tap."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from blocksparse import ChannelMap, CudnnRule
from blocksparse.layers import BlocksparseConvTranspose
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, RAGGED, assert_all_close, full, normal

KERAS_LAYERS = {1: keras.layers.Conv1DTranspose, 2: keras.layers.Conv2DTranspose, 3: keras.layers.Conv3DTranspose}
WIDENING = ChannelMap(RAGGED.blocks, 6, 7)


def line_layer(kernel, channel_map=None, **options):
    """A 1-D layer with the given flat kernel."""
    layer = BlocksparseConvTranspose(channel_map or full(1, 1), len(kernel), use_bias=False, **options)
    layer.build((None, None, layer.channel_map.in_channels))
    layer.kernel.assign(np.asarray(kernel, float))
    return layer


def assert_matches_keras(image_size, **options):
    images = normal(2, *image_size, 6).astype(np.float32)
    ours = BlocksparseConvTranspose(WIDENING, bias_initializer="random_normal", **options)
    outputs = ours(images)
    theirs = KERAS_LAYERS[len(image_size)](7, **options)
    theirs.build(images.shape)
    theirs.set_weights([ours.dense_kernel(), *ours.get_weights()[1:]])
    if "dilation_rate" in options:  # on the CPU, only XLA runs Keras's layer then
        theirs = tf.function(theirs, jit_compile=True, autograph=False)
    assert_all_close([outputs], [theirs(images)], 1e-5)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_every_size_and_output_padding_gives_the_values_of_keras(padding, stride):
    for size, extra in itertools.product(range(1, 6), [None, *range(stride)]):
        options = {"kernel_size": size, "strides": stride, "padding": padding, "output_padding": extra}
        if padding == "same" and extra == 0 and size % 2 == 0:  # Keras states a shape, but TensorFlow cannot run it
            stated = KERAS_LAYERS[1](7, **options).compute_output_shape((2, 4, 6))
            assert BlocksparseConvTranspose(WIDENING, **options)(tf.ones((2, 4, 6))).shape == stated
        else:
            assert_matches_keras((4,), **options)


@pytest.mark.parametrize(
    ("image_size", "options"),
    [
        ((4, 5), {"kernel_size": (4, 3), "strides": (2, 3), "padding": "same", "activation": "relu"}),
        ((4, 5), {"kernel_size": 3, "strides": (2, 3), "output_padding": (0, 2), "activation": "tanh"}),
        ((6, 5), {"kernel_size": (2, 3), "dilation_rate": (3, 2), "padding": "same", "use_bias": False}),
        ((2, 3, 4), {"kernel_size": (3, 1, 2), "strides": (1, 2, 2), "padding": "same"}),
    ],
)
def test_gives_the_values_of_the_keras_layer_with_its_dense_kernel(image_size, options):
    assert_matches_keras(image_size, **options)


@oracle.quick(20)
@given(oracle.cases().filter(lambda case: case.padding != "same"), st.booleans(), st.lists(st.booleans(), min_size=4))
def test_values_and_gradients_with_any_sizes_unknown(case, first, known):
    layer = BlocksparseConvTranspose(
        case.channel_map,
        case.filter_size,
        case.strides,
        case.padding,
        "channels_first" if first else "channels_last",
        case.dilations,
        bias_initializer="random_normal",
        dtype="float64",
    )
    axes = list(zip(case.image_size, case.strides, case.filter_size, case.dilations, case.padding, strict=True))
    size = [(n - 1) * stride + (taps - 1) * gap + 1 - sum(cut) for n, stride, taps, gap, cut in axes]
    arrange, restore = (oracle.to_channels_first, oracle.to_channels_last) if first else (tf.identity, tf.identity)
    images = arrange(case.images())
    if min(size) < 1:
        with pytest.raises(ValueError, match="gives an output of size"):
            layer(images)
        return
    sizes = [n if keep else None for n, keep in zip((case.batch, *case.image_size), known, strict=False)]
    sizes.insert(1 if first else len(sizes), case.channel_map.in_channels)
    layer.build(tuple(sizes))
    layer.kernel.assign(case.kernel())
    function = tf.function(layer, autograph=False).get_concrete_function(tf.TensorSpec(sizes, tf.float64))
    assert tuple(function.output_shapes) == layer.compute_output_shape(sizes)

    def stock(x, w, b):
        before = [cut[0] for cut in case.padding]
        return arrange(oracle.scatter(case, restore(x), w, before, size) + b)

    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = function(images)
    gradients = tape.gradient(outputs, [images, *layer.weights], tf.constant(oracle.output_gradient(outputs.shape)))
    assert_all_close([outputs, *gradients], oracle.value_and_gradients(stock, images, *layer.get_weights()))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "causal"}, [1, 2, 13, 20]),
        ({"padding": "causal", "output_padding": 0}, [1, 2, 13]),
        ({"padding": 1, "output_padding": 1}, [2, 13, 20, 30]),
        ({"padding": ((-1, 3),)}, [0, 1, 2]),
    ],
)
def test_padding_beyond_keras(options, expected):
    assert line_layer([1, 2, 3], strides=2, **options)(np.array([[[1.0], [10.0]]])).numpy().ravel().tolist() == expected


@pytest.mark.parametrize(("image_size", "planned"), [((8, 8), True), ((8, None), False)])
def test_one_op_runs_on_the_input_as_it_is_with_bias_and_relu(image_size, planned):
    layer = BlocksparseConvTranspose(WIDENING, 4, 2, "same", activation="relu")
    layer.build((None, None, None, 6))
    graph = tf.function(layer).get_concrete_function(tf.TensorSpec((None, *image_size, 6))).graph
    op = graph.outputs[0].op.inputs[0].op
    assert (op.type, op.inputs[0].op.type, op.get_attr("activation")) == (
        "BlocksparseFusedBprop",
        "Placeholder",
        b"relu",
    )
    assert bool(op.get_attr("image_tables")) == planned


def test_set_dense_kernel_takes_the_layout_of_keras():
    layer = BlocksparseConvTranspose([([0], [1, 2])], 1)
    layer.build((None, 4, 1))
    layer.set_dense_kernel([[[0], [2], [3]]])
    assert layer(tf.ones((1, 1, 1))).numpy().ravel().tolist() == [0, 2, 3]
    with pytest.raises(ValueError, match="zero outside the blocks"):
        layer.set_dense_kernel([[[1], [2], [3]]])


@pytest.mark.parametrize("initializer", ["glorot_uniform", "he_normal"])
def test_each_block_starts_with_the_variance_of_a_keras_layer_of_its_size(initializer):
    keras.utils.set_random_seed(0)
    ours = BlocksparseConvTranspose(ChannelMap.grouped(32, 256, 2), 5, kernel_initializer=initializer)
    theirs = keras.layers.Conv2DTranspose(128, 5, kernel_initializer=initializer)
    ours.build((None, 4, 4, 32))
    theirs.build((None, 4, 4, 16))
    assert ours.kernel.numpy().var() == pytest.approx(theirs.kernel.numpy().var(), rel=0.05)


def test_the_config_and_the_op_carry_every_argument():
    rule = CudnnRule(4, 4, 1)
    arguments = {"strides": (2, 3), "output_padding": (1, 0), "cudnn_prefer": "no_workspace", "workspace_byte_limit": 7}
    text = json.dumps(keras.layers.serialize(BlocksparseConvTranspose(full(8, 16), 3, cudnn_rule=rule, **arguments)))
    layer = keras.layers.deserialize(json.loads(text))
    assert {name: getattr(layer, name) for name in arguments} == arguments
    assert (layer.channel_map, layer.cudnn_rule) == (full(8, 16), rule)
    for size in (5, None):
        graph = tf.function(layer).get_concrete_function(tf.TensorSpec((1, size, 5, 8))).graph
        (op,) = (op for op in graph.get_operations() if op.type == "BlocksparseFusedBprop")
        assert (op.get_attr("cudnn_prefer"), op.get_attr("workspace_byte_limit")) == (b"no_workspace", 7)
        assert op.get_attr("route_tables")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": 2, "output_padding": 3}, "output_padding must be less than strides, 2, .* got 3"),
        ({"strides": (3, 2), "output_padding": 2}, r"less than strides, \(3, 2\), .* got 2"),
        ({"strides": (2, 2), "output_padding": (1, 1, 1)}, "output_padding must hold 2 numbers"),
        ({"output_padding": -1}, "output_padding .* got -1"),
        ({"output_padding": 0.5}, "output_padding .* got 0.5"),
        ({"strides": 0}, "strides .* got 0"),
        ({"strides": 2**62}, f"strides .* got {2**62}"),
        ({"dilation_rate": 2**31 - 1}, "dilations .* limit"),
        ({"padding": 2**40}, f"padding .* got {2**40}"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        BlocksparseConvTranspose(RAGGED, 3, **options)


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"strides": 2**31 - 1}, (1, 4, 1), "2147483647"),
        ({"padding": 3}, (1, 2, 1), r"size .*-2"),
        ({}, (1, 0, 1), r"size \(0,\)|must fit in the image"),
        ({}, (1, 4, 2), "1 channels.* got 2|have value 1"),
    ],
    ids=["too large", "nothing left", "no image", "channels"],
)
def test_an_input_that_does_not_fit_is_an_error(options, shape, message, at_run_time):
    layer = line_layer([1, 2, 3], **options)
    function = tf.function(layer, input_signature=[tf.TensorSpec([None] * 3)]) if at_run_time else layer
    with pytest.raises(BAD_INPUT, match=message):
        function(tf.ones(shape))


def test_empty_batch():
    layer = line_layer([1, 2, 3], strides=2)
    with tf.GradientTape() as tape:
        outputs = layer(tf.ones((0, 4, 1)))
    assert outputs.shape == (0, 9, 1)
    assert tape.gradient(outputs, layer.kernel).numpy().tolist() == [0, 0, 0]


def test_half_precision_sums():
    layer = BlocksparseConvTranspose(full(512, 1), 1, 2, dtype="float16")
    layer.build((1, 1, 512))
    layer.kernel.assign(np.repeat([1.0, -1.0], 256))
    assert layer(np.full((1, 1, 512), 256.0)).numpy().ravel().tolist() == [0, 0]


def test_nan_reaches_what_depends_on_it_and_nothing_else():
    images = np.ones((2, 4, 2), np.float32)
    images[1, 1, 0] = images[..., 1] = np.nan
    outputs = line_layer([1, 2], ChannelMap([([0], [0])], 2, 1), strides=3)(images)
    assert np.argwhere(np.isnan(outputs)).tolist() == [[1, 3, 0], [1, 4, 0]]
