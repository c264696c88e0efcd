"""`layers.BlocksparseConv` against Keras's own layers: values, weights, configuration and saving."""

import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from blocksparse import ChannelMap
from blocksparse.layers import BlocksparseConv
from tests.tensorflow import oracle
from tests.tensorflow.oracle import RAGGED, assert_all_close, normal

KERAS_LAYERS = {1: keras.layers.Conv1D, 2: keras.layers.Conv2D, 3: keras.layers.Conv3D}
MASK = oracle.dense_kernel(RAGGED, (1,), np.ones(RAGGED.pair_count)).numpy()[0] > 0


def built(channel_map=RAGGED, kernel_size=(2, 3), **options):
    layer = BlocksparseConv(channel_map, kernel_size, **options)
    layer.build((None, None, None, channel_map.in_channels))
    return layer


def ops_in(function):
    return [op for op in function.graph.get_operations() if op.type not in ("Placeholder", "Identity", "NoOp")]


@pytest.mark.parametrize(
    ("image_size", "options"),
    [
        ((9,), {"kernel_size": 3, "padding": "causal", "dilation_rate": 2}),
        ((10,), {"kernel_size": 4, "padding": "same", "strides": 3, "activation": "tanh"}),
        ((6, 7), {"kernel_size": (2, 3), "padding": "SAME", "strides": (2, 2), "activation": "relu"}),
        ((8, 7), {"kernel_size": 2, "padding": "same", "dilation_rate": (3, 1), "use_bias": False}),
        ((4, 5, 6), {"kernel_size": 3, "strides": (1, 2, 1), "activation": keras.layers.LeakyReLU(0.1)}),
    ],
)
def test_gives_the_values_of_the_keras_layer_with_its_dense_kernel(image_size, options):
    images = normal(2, *image_size, 6).astype(np.float32)
    ours = BlocksparseConv(RAGGED, bias_initializer="random_normal", **options)
    outputs = ours(images)
    theirs = KERAS_LAYERS[len(image_size)](6, **options)
    theirs.build(images.shape)
    theirs.set_weights([ours.dense_kernel(), *ours.get_weights()[1:]])
    assert_all_close([outputs], [theirs(images)], 1e-5)


@oracle.quick(25)
@given(oracle.cases(), st.booleans(), st.lists(st.booleans(), min_size=4, max_size=4))
def test_values_and_gradients_with_any_sizes_unknown(case, first, known):
    data_format = "channels_first" if first else "channels_last"
    layer = BlocksparseConv(
        case.channel_map, case.filter_size, case.strides, case.padding, data_format, case.dilations, dtype="float64"
    )
    arrange = oracle.to_channels_first if first else tf.constant
    images = arrange(case.images())
    sizes = [size if keep else None for size, keep in zip((case.batch, *case.image_size), known, strict=False)]
    sizes.insert(1 if first else len(sizes), case.channel_map.in_channels)
    layer.build(tuple(sizes))
    layer.kernel.assign(case.kernel())
    function = tf.function(layer, autograph=False).get_concrete_function(tf.TensorSpec(sizes, tf.float64))
    assert tuple(function.output_shapes) == layer.compute_output_shape(sizes)

    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = function(images)
    gradients = tape.gradient(outputs, [images, layer.kernel], tf.constant(oracle.output_gradient(outputs.shape)))
    restore = oracle.to_channels_last if first else tf.identity
    expected = oracle.value_and_gradients(lambda x, w: arrange(case.expected(restore(x), w)), images, case.kernel())
    assert_all_close([outputs, *gradients], expected)


@pytest.mark.parametrize(("image_size", "planned"), [((8, 8), True), ((8, None), False)])
def test_bias_and_relu_fuse_and_a_static_size_brings_its_tables(image_size, planned):
    layer = built(activation="relu")
    ops = ops_in(tf.function(layer).get_concrete_function(tf.TensorSpec((None, *image_size, 6))))
    assert [op.type for op in ops] == ["ReadVariableOp", "ReadVariableOp", "BlocksparseFusedFprop"]
    assert bool(ops[-1].get_attr("image_tables")) == planned


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 1e-2), ("mixed_bfloat16", 5e-2)])
def test_mixed_precision_keeps_float32_weights(policy, tolerance):
    mixed, plain, images = built(dtype=policy), built(), normal(2, 5, 5, 6)
    plain.set_weights(mixed.get_weights())
    with tf.GradientTape() as tape:
        outputs = mixed(images)
    assert outputs.dtype.name == policy.removeprefix("mixed_")
    assert [gradient.dtype for gradient in tape.gradient(outputs, mixed.weights)] == [tf.float32] * 2
    assert_all_close([outputs], [plain(images)], tolerance)


def test_dense_kernel_adds_up_the_blocks_in_the_flat_order():
    layer = built(dtype="float64")
    assert_all_close([layer.dense_kernel()], [oracle.dense_kernel(RAGGED, (2, 3), layer.kernel.numpy())])


def test_set_dense_kernel_round_trips_and_shares_pairs_equally():
    layer, dense = built(dtype="float64"), normal(2, 3, 6, 6) * MASK
    layer.set_dense_kernel(dense)
    assert_all_close([layer.dense_kernel()], [dense])
    by_pair = layer.kernel.numpy().reshape(-1, 2, 3)
    assert_all_close([by_pair[4], by_pair[7]], [dense[..., 0, 0] / 2] * 2)


def test_set_dense_kernel_drops_weights_only_when_told():
    layer, dense = built(dtype="float64"), normal(2, 3, 6, 6) * MASK
    stray = dense.copy()
    stray[1, 2, 5, 1] = 1e-30
    with pytest.raises(ValueError, match=r"kernel\[\.\.\., 5, 1\]; pass drop=True"):
        layer.set_dense_kernel(stray)
    with pytest.raises(ValueError, match=r"shape \(2, 3, 6, 6\), got \(3, 2, 6, 6\)"):
        layer.set_dense_kernel(np.zeros((3, 2, 6, 6)))
    with pytest.raises(ValueError, match="no kernel yet"):
        BlocksparseConv(RAGGED, 3).set_dense_kernel(dense)
    layer.set_dense_kernel(stray, drop=True)
    np.testing.assert_array_equal(layer.dense_kernel(), dense)


@pytest.mark.parametrize(
    ("initializer", "variances"),
    [
        (None, (2 / (8 + 64), 2 / (96 + 16))),
        ("he_normal", (2 / 8, 2 / 96)),
        ("lecun_uniform", (1 / 8, 1 / 96)),
        (keras.initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal", seed=1), (3 / 64, 3 / 16)),
    ],
)
def test_variance_scaling_uses_each_channels_real_fans(initializer, variances):
    keras.utils.set_random_seed(0)
    channel_map = ChannelMap([(range(8), range(64)), (range(8, 104), range(64, 80))])
    layer = built(channel_map, (5, 5), **({"kernel_initializer": initializer} if initializer else {}))
    blocks = np.split(layer.kernel.numpy(), [8 * 64 * 25])
    np.testing.assert_allclose([25 * block.var() for block in blocks], variances, rtol=0.05)


@pytest.mark.parametrize(
    "initializer",
    [
        keras.initializers.Orthogonal(seed=1),
        keras.initializers.Constant(normal(2, 3, 6, 6)),
        *(
            [keras.initializers.HeNormal(seed=1, input_axes=[2], output_axes=[3])]
            if "input_axes" in inspect.signature(keras.initializers.HeNormal).parameters  # not in the oldest Keras
            else []
        ),
        lambda shape, dtype: tf.reshape(tf.range(np.prod(shape), dtype=dtype), shape),
    ],
)
def test_other_initializers_see_the_keras_layout(initializer):
    expected = initializer((2, 3, 6, 6), dtype="float32") * MASK
    assert_all_close([built(kernel_initializer=initializer).dense_kernel()], [expected], 1e-6)


def test_elementwise_options_never_make_the_dense_kernel():
    options = {"kernel_initializer": "ones", "kernel_regularizer": "l1", "kernel_constraint": "non_neg"}
    layer = built(ChannelMap([([0], [0]), ([1], [1])], 2**20, 2**20), **options)  # dense: 26 terabytes
    assert float(sum(layer.losses)) == pytest.approx(0.12)
    assert layer.kernel.constraint(-layer.kernel).numpy().tolist() == [0] * 12


@pytest.mark.parametrize(
    "constraint", [keras.constraints.UnitNorm([0, 1, 2]), keras.constraints.MaxNorm(0.1), keras.constraints.NonNeg()]
)
def test_constraints_act_on_the_keras_layout(constraint):
    layer = built(kernel_constraint=constraint)
    expected = constraint(layer.dense_kernel())
    keras.optimizers.SGD().apply([tf.zeros_like(layer.kernel)], [layer.kernel])
    assert_all_close([layer.dense_kernel()], [expected], 1e-6)


class OneTap(keras.Regularizer):
    def __call__(self, kernel):
        return tf.reduce_sum(kernel[0, 1] ** 2)


@pytest.mark.parametrize("regularizer", [keras.regularizers.L2(0.5), OneTap()])
def test_regularizers_give_the_losses_of_the_keras_layer(regularizer):
    options = {"kernel_regularizer": regularizer, "bias_regularizer": "l1", "activity_regularizer": "l2"}
    ours, theirs = built(bias_initializer="ones", **options), keras.layers.Conv2D(6, (2, 3), **options)
    theirs.build((None, None, None, 6))
    theirs.set_weights([ours.dense_kernel(), ours.bias])
    for layer in (ours, theirs):
        layer(normal(2, 4, 4, 6))
    assert len(ours.losses) == 3
    assert_all_close(ours.losses, theirs.losses, 1e-5)


def test_trains_step_for_step_like_a_grouped_keras_layer():
    def trained(layer):
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((5, 5, 4)), layer, keras.layers.GlobalAveragePooling2D(), head])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(normal(12, 5, 5, 4), normal(12, 1), batch_size=5, epochs=2, shuffle=False, verbose=0)
        return model(normal(3, 5, 5, 4))

    options = {"activation": "relu", "kernel_initializer": keras.initializers.Constant(0.05)}
    ours = trained(BlocksparseConv(ChannelMap.grouped(4, 6, 2), 3, **options))
    assert_all_close([ours], [trained(keras.layers.Conv2D(6, 3, groups=2, **options))], 1e-5)


def test_the_config_is_compact_json_that_holds_every_argument():
    arguments = {
        "kernel_size": (2, 3),
        "strides": 2,
        "padding": ((1, 0), (-1, 2)),
        "data_format": "channels_first",
        "dilation_rate": (1, 2),
        "use_bias": False,
        "cudnn_prefer": "no_workspace",
        "workspace_byte_limit": 2**40,
        "activation": keras.activations.gelu,
    }
    objects = {
        "kernel_initializer": keras.initializers.HeNormal(3),
        "bias_initializer": keras.initializers.Constant(2),
        "kernel_regularizer": keras.regularizers.L1(0.1),
        "bias_regularizer": keras.regularizers.L2(0.2),
        "activity_regularizer": keras.regularizers.L2(0.3),
        "kernel_constraint": keras.constraints.MaxNorm(4),
        "bias_constraint": keras.constraints.MaxNorm(5),
    }
    channel_map = ChannelMap.shuffled(4096, 4096, groups=4)
    text = json.dumps(keras.layers.serialize(BlocksparseConv(channel_map, **arguments, **objects)))
    layer = keras.layers.deserialize(json.loads(text))
    assert len(text) < 3000
    assert layer.channel_map == channel_map
    assert {name: getattr(layer, name) for name in arguments} == arguments
    assert all(getattr(layer, name).get_config() == value.get_config() for name, value in objects.items())


@pytest.mark.parametrize(
    "argument",
    [
        {"kernel_size": 0},
        {"kernel_size": 2.5},
        {"strides": (1, 1, 1)},
        {"dilation_rate": (0, 1)},
        {"padding": "half"},
        {"padding": "causal"},
        {"padding": ()},
        {"padding": ((1, 1),)},
        {"padding": ((1, 1, 1), (0, 0))},
        {"data_format": "NHWC"},
        {"cudnn_prefer": "quickest"},
        {"workspace_byte_limit": 0.5},
        {"groups": 2},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_at_construction(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        BlocksparseConv(RAGGED, **{"kernel_size": (3, 3)} | argument)


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((1, 8, 8, 5), "float32", "the map's 6 channels, got 5"),
        ((1, 6), "float32", "rank 3 to 5, got rank 2"),
        ((1, 8, 6), "float32", r"kernel_size must .* 1 image axes .* got \(3, 3\)"),
        ((1, 8, 8, 6), "int32", "float32, float16, bfloat16 or float64, got int32"),
    ],
)
def test_mismatched_inputs_give_the_expected_and_the_actual(shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        BlocksparseConv(RAGGED, (3, 3))(tf.zeros(shape, dtype))


def test_a_channel_count_known_only_at_run_time_is_checked_then():
    function = tf.function(built()).get_concrete_function(tf.TensorSpec([None] * 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="6 channels on axis 3, got 5"):
        function(tf.zeros((1, 8, 8, 5)))
