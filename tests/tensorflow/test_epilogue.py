"""The fused epilogue in the ops, the op objects and the layers, against stock ops in float64."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, BlocksparseDeconv, ChannelMap, layers
from blocksparse.lut import Window
from blocksparse.tensorflow import Convolution, Epilogue
from blocksparse.tensorflow.library import raw_ops
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, Case, assert_all_close, normal, value_and_gradients

# As oracle.RAGGED, but with 5 inputs and 4 outputs, so that no mix-up of the two sides fits.
UNEVEN = ChannelMap([([4, 0, 2], [2, 0]), ([1, 0], [0, 1])], 5, 4)
CASE = Case(UNEVEN, 2, (5,), (2,), (2,), (1,), ((1, 0),))  # the output has 3 positions
VECTORS = ("scale", "bias", "gamma", "beta", "mean", "variance")
EPSILON, SLOPE = 0.1, 0.25
STOCK = {
    "linear": tf.identity,
    "relu": lambda x: tf.maximum(x, 0),
    "relu6": lambda x: tf.clip_by_value(x, 0, 6),
    "leaky_relu": lambda x: tf.maximum(x, SLOPE * x),
    "silu": lambda x: x / (1 + tf.exp(-x)),
    "hard_silu": lambda x: x * tf.clip_by_value(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: x * (1 + tf.math.erf(x / np.sqrt(2))) / 2,
}


class Fused:
    """One fused op and its stock twin, as functions of (source, kernel, residual, *vectors) in channels last."""

    def __init__(self, activation, names=VECTORS, transposed=False, data_format="channels_last"):
        self.activation, self.names, self.transposed = activation, names, transposed
        self.convolution = Convolution.for_any_size(UNEVEN, Window(2, 2, 1, CASE.padding), data_format)
        source, result = [(2, 5, 5), (2, 3, 4)][:: -1 if transposed else 1]
        vectors = [normal(result[-1], seed=VECTORS.index(name)) for name in names]
        vectors = [abs(vector) if name == "variance" else vector for name, vector in zip(names, vectors, strict=True)]
        self.arguments = [tf.constant(a) for a in (normal(*source), CASE.kernel(), 3 * normal(*result), *vectors)]

    def ours(self, source, kernel, residual, *vectors):
        """Calls the op itself, which takes every activation whether or not a tape is watching."""
        lay_out = tf.identity if self.convolution.channels_last else lambda x: tf.transpose(x, [0, 2, 1])
        named = dict(zip(self.names, vectors, strict=True))
        epilogue = Epilogue(named, lay_out(residual), self.activation, SLOPE, EPSILON)
        arguments = epilogue.arguments() | self.convolution.attributes()
        if self.transposed:
            return lay_out(raw_ops.blocksparse_fused_bprop(lay_out(source), kernel, [5], **arguments))
        return lay_out(raw_ops.blocksparse_fused_fprop(lay_out(source), kernel, **arguments))

    def stock(self, source, kernel, residual, *vectors):
        named = dict(zip(self.names, vectors, strict=True))
        if self.transposed:
            sums = oracle.scatter(
                replace(CASE, channel_map=UNEVEN.transposed(), image_size=(3,)), source, kernel, [1], [5]
            )
        else:
            sums = CASE.expected(source, kernel)
        values = named.get("scale", 1) * sums + named.get("bias", 0)
        if "mean" in named:
            values = (values - named["mean"]) / tf.sqrt(named["variance"] + EPSILON)
        return STOCK[self.activation](named.get("gamma", 1) * values + named.get("beta", 0) + residual)

    def check(self, wrap=lambda function: function):
        want = value_and_gradients(self.stock, *self.arguments)
        assert_all_close(value_and_gradients(wrap(self.ours), *self.arguments), want, 1e-10)


@pytest.mark.parametrize("activation", STOCK)
@pytest.mark.parametrize(("transposed", "data_format"), [(False, "channels_last"), (True, "channels_first")])
def test_each_activation_and_the_gradient_of_every_input(activation, transposed, data_format):
    Fused(activation, VECTORS, transposed, data_format).check()


@pytest.mark.parametrize("names", [(), ("bias",), ("scale",), ("variance", "mean"), ("mean", "beta", "variance")])
@pytest.mark.parametrize(("transposed", "data_format"), [(True, "channels_last"), (False, "channels_first")])
def test_any_vectors_in_any_order(names, transposed, data_format):
    Fused("relu6", names, transposed, data_format).check()


@pytest.mark.parametrize(("activation", "transposed"), [("gelu", False), ("leaky_relu", True)])
@pytest.mark.parametrize("mode", ["unknown shapes", "xla"])
def test_graphs(activation, transposed, mode):
    fused = Fused(activation, VECTORS, transposed)
    specs = [tf.TensorSpec(None, tf.float64)] * len(fused.arguments)
    options = {"jit_compile": True} if mode == "xla" else {"input_signature": specs}
    fused.check(lambda function: tf.function(function, autograph=False, **options))


@pytest.mark.parametrize(("activation", "transposed"), [("silu", False), ("gelu", True), ("leaky_relu", False)])
def test_second_order_gradients(activation, transposed):
    fused = Fused(activation, VECTORS, transposed)

    def first_order(function):
        def flat_gradient(*tensors):
            with tf.GradientTape() as tape:
                tape.watch(tensors)
                loss = tf.reduce_sum(tf.sin(function(*tensors)))
            return tf.concat([tf.reshape(gradient, [-1]) for gradient in tape.gradient(loss, tensors)], 0)

        return flat_gradient

    got, want = (value_and_gradients(first_order(each), *fused.arguments) for each in (fused.ours, fused.stock))
    assert_all_close(got, want, 1e-8)


@pytest.mark.parametrize(("mapped", "transposed"), [((0, 2), False), ((0,), True), ((2,), True), ((0, 3), False)])
def test_vectorized_map_folds_images_and_residuals_and_loops_over_weights(mapped, transposed):
    fused = Fused("hard_silu", VECTORS, transposed)
    stacks = [tf.stack([fused.arguments[index] * factor for factor in (1, -2, 3)]) for index in mapped]

    def on_one(function):
        return lambda rows: function(
            *(dict(enumerate(fused.arguments)) | dict(zip(mapped, rows, strict=True))).values()
        )

    function = tf.function(lambda: tf.vectorized_map(on_one(fused.ours), stacks, warn=False), autograph=False)
    assert_all_close(function(), [on_one(fused.stock)(rows) for rows in zip(*stacks, strict=True)], 1e-10)
    assert ("While" in str(function.get_concrete_function().graph.as_graph_def())) == (3 in mapped)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": [np.zeros((2, 3, 4))] * 2}, "residual must list 0 or 1 tensors"),
        ({"residual": [np.zeros((2, 1, 4))]}, r"residual must have shape \(2, 3, 4\)"),
        ({"vectors": [np.zeros(4)]}, "must name each of the 1 vectors"),
        ({"vectors": [np.zeros(4)], "vector_names": ["gain"]}, "must be one of scale, .* got gain"),
        ({"vectors": [np.zeros(4)] * 2, "vector_names": ["bias"] * 2}, "lists bias twice"),
        ({"vectors": [np.zeros(4)] * 2, "vector_names": ["mean", "variance"], "epsilon": "nan"}, "0 or more"),
        ({"epsilon": "small"}, "epsilon must spell a number"),
        ({"activation": "tanh"}, "activation must be one of linear, .* got tanh"),
        ({"negative_slope": -1.0}, "negative_slope must be 0 or more"),
    ],
)
def test_a_bad_epilogue_is_refused(changes, message):
    arguments = Epilogue().arguments() | Fused("linear").convolution.attributes() | changes
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        raw_ops.blocksparse_fused_fprop(CASE.images(), CASE.kernel(), **arguments)
    with tf.Graph().as_default(), pytest.raises(ValueError, match=message):
        raw_ops.blocksparse_fused_fprop(CASE.images(), CASE.kernel(), **arguments)


@pytest.mark.parametrize("kind", [BlocksparseConv, BlocksparseDeconv])
@pytest.mark.parametrize(("activation", "stock"), [("swish", "silu"), ("leaky_relu",) * 2, (tf.nn.relu6, "relu6")])
def test_op_objects(kind, activation, stock):
    op = kind(UNEVEN, (3,), (4,), strides=(2,))
    arguments = normal(op.sizeF), normal(*op.i_shape(2)), normal(4), normal(4, seed=1), normal(*op.o_shape(2))

    def ours(F, I, scale, bias, residual):
        return op(F, I, scale=scale, bias=bias, residual=residual, activation=activation, negative_slope=SLOPE)

    def apart(F, I, scale, bias, residual):
        return STOCK[stock](scale[:, None, None, None] * op(F, I) + bias[:, None, None, None] + residual)

    assert_all_close([ours(*arguments)], [apart(*map(tf.constant, arguments))])
    assert_all_close(value_and_gradients(ours, *arguments), value_and_gradients(apart, *arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation must be a function or one of"),
        ({"negative_slope": float("nan")}, "negative_slope must be a finite number"),
        ({"residual": tf.zeros((1, 4, 4), tf.float16)}, "residual must be float32"),
        ({"bias": tf.zeros(4, tf.int32)}, "bias must be float32, "),
        ({"scale": np.zeros(5)}, "scale must be a vector of 4 elements"),
    ],
)
def test_op_objects_refuse_a_bad_epilogue(options, message):
    op = BlocksparseConv(UNEVEN, (3,), (4,))
    with pytest.raises(BAD_INPUT, match=message):
        op(tf.zeros(op.sizeF), tf.zeros((1, 5, 4)), **options)


def layer_with_norm(activation, kind=layers.BlocksparseConv, dtype="float64", **norm_options):
    norm = keras.layers.BatchNormalization(epsilon=EPSILON, dtype=dtype, **norm_options)
    layer = kind(UNEVEN, 3, padding="same", activation=activation, batch_norm=norm, dtype=dtype)
    layer.build((None, None, 5))
    for seed, weight in enumerate(layer.weights):
        values = normal(*weight.shape, seed=seed)
        weight.assign(abs(values) if weight is norm.moving_variance else values)
    return layer


def in_stock_ops(layer, images, residual, training=False):
    convolve = keras.ops.conv if type(layer) is layers.BlocksparseConv else keras.ops.conv_transpose
    sums = convolve(images, layer.dense_kernel(), 1, "same") + layer.bias
    return layer.activation(layer.batch_norm(sums, training=training) + residual)


def computing_ops(function, *tensors):
    graph = tf.function(function, autograph=False).get_concrete_function(*tensors).graph
    return [
        op.type
        for op in graph.get_operations()
        if op.type not in ("Placeholder", "ReadVariableOp", "Identity", "NoOp", "Const")
    ]


IMAGES, SHORTCUT = tf.constant(normal(2, 6, 5)), tf.constant(3 * normal(2, 6, 4))
WIDE = {"dtype": "float64"}
INSIDE = {
    **{name: lambda name=name: name for name in (*STOCK, "swish", "hard_swish")},
    "ReLU": lambda: keras.layers.ReLU(**WIDE),
    "ReLU up to 6": lambda: keras.layers.ReLU(6.0, **WIDE),
    "leaky ReLU": lambda: keras.layers.ReLU(negative_slope=0.1, **WIDE),
    "LeakyReLU": lambda: keras.layers.LeakyReLU(1.5, **WIDE),
    "Activation": lambda: keras.layers.Activation("gelu", **WIDE),
}
AFTER = {
    "tanh": lambda: "tanh",
    "approximate gelu": lambda: keras.ops.gelu,
    "ReLU up to 1": lambda: keras.layers.ReLU(1.0, **WIDE),
    "leaky ReLU up to 6": lambda: keras.layers.ReLU(6.0, 0.1, **WIDE),
    "threshold": lambda: keras.layers.ReLU(threshold=0.5, **WIDE),
    "another dtype": keras.layers.ReLU,
    "subclass": lambda: type("Doubled", (keras.layers.ReLU,), {"call": lambda self, x: 2 * x})(**WIDE),
}


@pytest.mark.parametrize("name", INSIDE | AFTER)
def test_a_layers_inference_is_one_op_if_the_kernels_have_its_activation(name):
    layer = layer_with_norm((INSIDE | AFTER)[name]())
    assert_all_close([layer(IMAGES, residual=SHORTCUT)], [in_stock_ops(layer, IMAGES, SHORTCUT)], 1e-6)
    ops = computing_ops(lambda x, shortcut: layer(x, residual=shortcut), IMAGES, SHORTCUT)
    assert ops[0] == "BlocksparseFusedFprop" and (len(ops) == 1) == (name in INSIDE)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "activation", "options"),
    [
        (layers.BlocksparseConv, "relu", {}),
        (layers.BlocksparseConv, "gelu", {"scale": False, "trainable": False}),
        (layers.BlocksparseConvTranspose, "swish", {"center": False}),
    ],
)
def test_a_layers_gradients(kind, activation, options, training):
    layer, results = layer_with_norm(activation, kind, **options), []
    for function in (lambda x, y, **mode: layer(x, residual=y, **mode), lambda *a, **k: in_stock_ops(layer, *a, **k)):
        with tf.GradientTape() as tape:
            tape.watch([IMAGES, SHORTCUT])
            outputs = function(IMAGES, SHORTCUT, training=training)
        results.append([outputs, *tape.gradient(outputs, [IMAGES, SHORTCUT, *layer.trainable_weights], SHORTCUT)])
    assert_all_close(*results, 1e-7)


def test_training_keeps_a_smooth_activations_input_rather_than_convolve_again():
    layer = layers.BlocksparseConv(UNEVEN, 3, activation="swish", **WIDE)
    layer.build(IMAGES.shape)
    ops = computing_ops(lambda images: value_and_gradients(layer, images), IMAGES)
    assert ops.count("BlocksparseFusedFprop") == 1 and "BlocksparseFprop" not in ops


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2**-9), ("mixed_bfloat16", 2**-6)])
def test_mixed_precision_needs_no_cast_and_has_float32_gradients(policy, tolerance):
    mixed, exact = (layer_with_norm("leaky_relu", dtype=dtype) for dtype in (policy, "float64"))
    for layer in (mixed, exact):  # eighths are exact in every dtype
        layer.kernel.assign(np.round(normal(*layer.kernel.shape) * 8) / 8)
    results = []
    for layer in (mixed, exact):
        images, shortcut = (tf.cast(tf.round(tensor * 8) / 8, layer.compute_dtype) for tensor in (IMAGES, SHORTCUT))
        assert computing_ops(lambda x, y, own=layer: own(x, residual=y), images, shortcut) == ["BlocksparseFusedFprop"]
        with tf.GradientTape() as tape:
            outputs = layer(images, residual=shortcut)
        results.append([outputs, *tape.gradient(outputs, layer.trainable_weights)])
    assert [result.dtype.name for result in results[0]] == [mixed.compute_dtype] + ["float32"] * 4
    for got, want in zip(*results, strict=True):
        largest = np.abs(want).max()
        assert_all_close([tf.cast(got, tf.float64) / largest], [want / largest], tolerance)


def test_a_model_with_a_residual_and_an_activation_layer_reloads(tmp_path):
    layer = layer_with_norm(keras.layers.LeakyReLU(0.1), dtype="float32")
    inputs = [keras.Input((None, 5)), keras.Input((None, 4))]
    model, arrays = (
        keras.Model(inputs, layer(inputs[0], residual=inputs[1])),
        [np.float32(IMAGES), np.float32(SHORTCUT)],
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_all_close([loaded(arrays)], [in_stock_ops(layer, *arrays)], 1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_a_residual_never_broadcasts(training):
    layer = layer_with_norm("relu")
    for images, shortcut in ((IMAGES, SHORTCUT[:, :1]), (keras.Input((6, 5), **WIDE), keras.Input((1, 4), **WIDE))):
        with pytest.raises(ValueError, match=r"residual must have the output's shape, \(\w+, 6, 4\)"):
            layer(images, residual=shortcut, training=training)
    specs = [tf.TensorSpec([None] * 3, tf.float64)] * 2
    function = tf.function(lambda x, y: layer(x, residual=y, training=training), input_signature=specs, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        function(IMAGES, SHORTCUT[:1])


def test_a_residual_must_be_one_tensor():
    layer = layer_with_norm("relu")
    with pytest.raises(ValueError, match="residual must"):
        layer(IMAGES, residual=[SHORTCUT, SHORTCUT])
