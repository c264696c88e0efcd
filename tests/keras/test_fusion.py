"""What `fuse=True` takes in, what it must leave, and that the results stay."""

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops

from blocksparse import ChannelMap, GradualPruning, densify, layers, sparsify
from blocksparse.lut import inspector
from tests.keras.helpers import assert_close, assert_same_results, data, randomised, sparse_layers

SHAPE = 6, 8


def conv(name="conv", size=3, padding="same", **options):
    return stock.Conv1D(8, size, padding=padding, name=name, **options)


def model_of(body, shape=SHAPE):
    """The last step keeps what `body` made from being an output."""
    images = keras.Input(shape)
    return randomised(keras.Model(images, ops.negative(body(images))))


def fused(model, **options):
    """The new model, and what each convolution took in."""
    sparse, report = sparsify(model, fuse=True, verbose=False, return_report=True, **options)
    return sparse, {row.name: " ".join(row.fused) for row in report.layers}


def check(model, want, images=None, tolerance=1e-4, **options):
    sparse, taken = fused(model, **options)
    assert taken == want
    for copy in (sparse, densify(sparse)):
        assert_same_results(copy, model, images, tolerance)
    return sparse


FUSED_ACTIVATIONS = {
    **{name: lambda name=name: stock.Activation(name) for name in ("relu", "relu6", "leaky_relu", "swish", "gelu")},
    "hard_swish": lambda: stock.Activation("hard_swish"),
    "ReLU": stock.ReLU,
    "ReLU up to 6": lambda: stock.ReLU(6.0),
    "leaky ReLU": lambda: stock.ReLU(negative_slope=0.1),
    "LeakyReLU": stock.LeakyReLU,
    "wrapped layer": lambda: stock.Activation(stock.LeakyReLU(1.5)),
    "wrapped op": lambda: stock.Activation(ops.silu),
    **{f"ops.{name}": lambda name=name: getattr(ops, name) for name in ("relu", "relu6", "silu", "hard_silu")},
    "ops.leaky_relu": lambda: lambda x: ops.leaky_relu(x, 0.05),
    "activations.relu": lambda: lambda x: keras.activations.relu(x, max_value=6),
    "activations.gelu": lambda: keras.activations.gelu,
}
OTHER_ACTIVATIONS = {
    "tanh": lambda: stock.Activation("tanh"),
    "approximate gelu": lambda: ops.gelu,
    "wrapped approximate gelu": lambda: stock.Activation(ops.gelu),
    "ReLU up to 1": lambda: stock.ReLU(1.0),
    "leaky ReLU up to 6": lambda: stock.ReLU(6.0, 0.1),
    "threshold": lambda: stock.ReLU(threshold=0.5),
    "negative slope": lambda: lambda x: ops.leaky_relu(x, -0.5),
    "subclass": lambda: type("Doubled", (stock.ReLU,), {"call": lambda self, x: 2 * x})(),
}


@pytest.mark.parametrize("name", FUSED_ACTIVATIONS | OTHER_ACTIVATIONS)
def test_activations(name):
    activation = (FUSED_ACTIVATIONS | OTHER_ACTIVATIONS)[name]()
    model = model_of(lambda x: activation(conv()(x) + x))
    check(model, {"conv": "add activation" if name in FUSED_ACTIVATIONS else "add"}, 5 * data(model), 1e-5)


def relu_of_sum(*terms, **options):
    return stock.ReLU()(stock.Add(**options)(list(terms)))


def norm(x, **options):
    return stock.BatchNormalization()(x, **options)


def pad(x):
    return stock.ZeroPadding1D((2, 0))(x)


GRAPHS = {
    "everything": (
        lambda x: relu_of_sum(x, norm(conv(padding="valid")(pad(x)))),
        {"conv": "padding batch norm add activation"},
    ),
    "the residual comes late": (
        lambda x: conv()(x) + ops.tanh(ops.sin(stock.Dense(8)(x))),
        {"conv": "add"},
    ),
    "two sums in a row": (lambda x: conv("a")(x) + x + conv("b")(x), {"a": "add", "b": "add"}),
    "a dense layer with nothing after it": (lambda x: conv(padding="valid")(pad(x)), {"conv": ""}),
    "a second reader of the sum": (lambda x: ops.relu(y := conv()(x) + x) * y, {"conv": "add"}),
    "the residual depends on the convolution": (lambda x: (y := conv()(x)) + ops.tanh(y), {"conv": ""}),
    "twice the same term": (lambda x: relu_of_sum(y := norm(conv()(x)), y), {"conv": "batch norm"}),
    "three terms": (lambda x: relu_of_sum(conv()(x), x, x), {"conv": ""}),
    "a constant term": (lambda x: conv()(x) + 1.0, {"conv": ""}),
    "the residual broadcasts": (lambda x: conv()(x) + ops.mean(x, 1, keepdims=True), {"conv": ""}),
    "the convolution broadcasts": (lambda x: conv(size=6, padding="valid")(x) + x, {"conv": ""}),
    "the batch broadcasts": (lambda x: conv()(x) + ops.mean(x, 0, keepdims=True), {"conv": ""}),
    "an activation before the sum": (lambda x: ops.relu(conv()(x)) + x, {"conv": "activation"}),
    "the layer's own activation": (lambda x: conv(activation="relu")(x) + x, {"conv": ""}),
    "a batch norm after the sum": (lambda x: norm(conv()(x) + x), {"conv": "add"}),
    "a regularised sum": (lambda x: relu_of_sum(conv()(x), x, activity_regularizer="l2"), {"conv": ""}),
    "a regularised convolution": (lambda x: conv(activity_regularizer="l2")(x) + x, {"conv": ""}),
    "a sum in another dtype": (lambda x: relu_of_sum(conv()(x), x, dtype="float64"), {"conv": ""}),
    "a shared convolution": (lambda x: (shared := conv())(shared(x) + x) + x, {"conv": ""}),
    "a shared activation and sum": (
        lambda x: (relu := stock.ReLU())((add := stock.Add())([conv("b")(relu(add([conv("a")(relu(x)), x]))), x])),
        {"a": "add activation", "b": "add activation"},
    ),
    "padding with a second reader": (lambda x: ops.relu(conv()(y := pad(x))) * y, {"conv": "activation"}),
    "padding and causal": (lambda x: ops.relu(conv(padding="causal")(pad(x))), {"conv": "padding activation"}),
    "padding and same": (lambda x: ops.relu(conv(size=2, dilation_rate=3)(pad(x))), {"conv": "padding activation"}),
    "padding and a strided same": (lambda x: ops.relu(conv(strides=2)(pad(x))), {"conv": "activation"}),
    "padding on another axis": (
        lambda x: ops.relu(conv()(stock.ZeroPadding1D(1, "channels_first")(x))),
        {"conv": "activation"},
    ),
    "transposed": (
        lambda x: relu_of_sum(stock.Conv1DTranspose(8, 2, name="conv")(pad(x[:, 3:])), x),
        {"conv": "add activation"},
    ),
    "separable": (
        lambda x: relu_of_sum(stock.SeparableConv1D(8, 3, name="conv")(pad(x)), x),
        {"conv": "padding add activation"},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name):
    body, taken = GRAPHS[name]
    sparse = check(model_of(body), taken)
    assert {layer.name for layer in sparse_layers(sparse)} - {"conv_depthwise"} == {k for k, v in taken.items() if v}


def test_one_of_two_branches_takes_the_sum_and_a_sparse_one_first():
    sparse, taken = fused(model := model_of(lambda x: conv("a")(x) + conv("b")(x)))
    assert sorted(taken.values()) == ["", "add"]
    assert_same_results(sparse, model)
    for order in (1, -1):
        branches = [conv("dense"), stock.DepthwiseConv1D(3, padding="same", name="sparse")][::order]
        model = model_of(lambda x, branches=branches: relu_of_sum(*(layer(x) for layer in branches)))
        check(model, {"dense": "", "sparse": "add activation"})


def test_unknown_sizes_are_alike_only_if_they_come_of_the_same_inputs():
    check(model_of(lambda x: conv()(x) + x, (None, 8)), {"conv": "add"})
    images, offsets = keras.Input((None, 8)), keras.Input((None, 8))
    model = randomised(keras.Model([images, offsets], -(conv()(images) + offsets)))
    check(model, {"conv": ""}, [data(model), data(model)[:, :1]])


def test_outputs_and_excluded_layers_stay():
    images = keras.Input(SHAPE)
    total = stock.Add(name="sum")([norm(conv("a")(images)), images])
    last = stock.ReLU(name="last")(conv("b")(total) + total)
    model = randomised(keras.Model(images, [total, last]))
    assert check(model, {"a": "batch norm", "b": "add"}).output_names == ["sum", "last"]
    model = model_of(lambda x: relu_of_sum(norm(conv()(x)), x, name="sum"))
    check(model, {"conv": "batch norm"}, exclude="sum")
    check(model, {"conv": ""}, exclude="conv")
    check(model, {"conv": ""}, fold_batch_norm=False)


def test_nested_and_sequential_models():
    images = keras.Input(SHAPE)
    unit = keras.Model(images, relu_of_sum(conv("unit")(images), images))
    chain = keras.Sequential([stock.ZeroPadding1D(1), conv("chain", padding="valid"), stock.LeakyReLU(), conv("end")])
    model = model_of(lambda x: ops.relu(chain(unit(unit(x)))))
    check(model, {"unit": "add activation", "chain": "padding activation", "end": ""})


def test_channels_first():
    def body(x):
        options = {"data_format": "channels_first"}
        convolution = layers.BlocksparseConv(ChannelMap.grouped(4, 4, 2), (2, 3), name="conv", **options)
        y = stock.BatchNormalization(axis=1)(convolution(stock.ZeroPadding2D(((0, 1), (2, 0)), **options)(x)))
        return relu_of_sum(y, x)

    check(model_of(body, (4, 5, 6)), {"conv": "padding batch norm add activation"})


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "float64"])
def test_dtype_policies(policy):
    def body(x):
        x = conv("first", dtype=policy)(x) + x  # whose residual is float32
        x = stock.Identity(dtype=policy)(x)
        return stock.LeakyReLU(dtype=policy)(conv(dtype=policy)(x) + x)

    check(model_of(body), {"first": "", "conv": "add activation"}, tolerance=1e-6 if policy == "float64" else 2e-2)


def test_layers_that_are_block_sparse_already_take_what_they_have_room_for():
    def sparse(name, **options):
        return layers.BlocksparseConv(ChannelMap.grouped(8, 8, 2), 3, padding="same", name=name, **options)

    def body(x):
        x = ops.silu(sparse("has_residual")(x, residual=x))
        x = norm(sparse("before_a_norm")(x, residual=x))
        x = sparse("has_norm", batch_norm=stock.BatchNormalization())(x, training=False) + x
        x = norm(sparse("given_a_mode")(x, training=False))
        return (shared := sparse("shared"))(shared(x), residual=x)

    model = model_of(body)
    taken = {"has_residual": "activation", "has_norm": "add", "given_a_mode": "batch norm"}
    assert_same_results(check(model, taken | {"before_a_norm": "", "shared": ""}), model, training=True)


def residual_model():
    def body(x):
        y = stock.LeakyReLU(0.1)(norm(conv("a", padding="valid")(pad(x))))
        return ops.silu(stock.Add(name="sum")([norm(conv("b")(y)), x]))

    return model_of(body)


def test_it_is_off_by_default_and_the_report_says_what_it_took():
    model = residual_model()
    assert len(sparsify(model, verbose=False).layers) == len(model.layers)
    _, report = sparsify(model, fuse=True, verbose=False, return_report=True)
    assert report.layers[1].folded[1] == "sum" and report.layers[1].skipped is None
    assert "fused: batch norm + add + activation" in str(report)
    with pytest.raises(ValueError, match="fuse must be True or False, got 'no'"):
        sparsify(model, fuse="no")


def test_training_follows_the_same_path_and_the_result_reloads(tmp_path):
    model = residual_model()
    sparse, images = fused(model)[0], data(model, batch=8)
    for each in (model, sparse):
        each.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=each is model)
        each.fit(images, images, batch_size=4, epochs=2, shuffle=False, verbose=0)
    sparse.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    densify(loaded).save(tmp_path / "dense.keras")
    for copy in (sparse, loaded, keras.saving.load_model(tmp_path / "dense.keras")):
        assert_same_results(copy, model)


def test_the_inspector_follows_a_residual(tmp_path):
    def body(x):
        x = layers.BlocksparseConv(ChannelMap.depthwise(8), 1)(x)
        return layers.BlocksparseConv([(range(4), range(4, 8)), (range(4, 8), range(4))], 1)(x, residual=x)

    model_of(body).save(tmp_path / "model.keras")
    assert inspector.load(tmp_path / "model.keras").reach == 5 / 8


def test_gradual_pruning_says_why_it_leaves_fused_layers_dense():
    sparse, _ = fused(residual_model())
    sparse.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match=r"layer 'a' would stay dense\. Prune before"):
        sparse.fit(data(sparse), data(sparse), verbose=0, callbacks=[GradualPruning(0.25, 4)])


def random_model(rng):
    """Chains of layers on earlier tensors of any age, so that many tensors have several readers."""
    shared = [stock.ReLU(), stock.BatchNormalization(), conv("shared")]
    tensors = [keras.Input(SHAPE)]

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def earlier():
        return tensors[-min(rng.geometric(0.25), len(tensors))]

    convolutions = (
        lambda x: conv(None, 1, use_bias=False)(x),
        lambda x: conv(None, padding="valid")(pad(x)),
        lambda x: stock.DepthwiseConv1D(3)(pad(x)),
        lambda x: stock.Conv1DTranspose(8, 2, padding="same")(x),
    )
    sums = (lambda x: x + earlier(), lambda x: stock.Add()([earlier(), x]), lambda x: x + earlier()[:, :1])
    for _ in range(5):
        tensors.append(one_of(*convolutions)(earlier()))
        activation = one_of(*FUSED_ACTIVATIONS.values(), *OTHER_ACTIVATIONS.values())()
        for step, chance in (norm, 0.6), (one_of(*sums), 0.7), (one_of(*shared), 0.15), (activation, 0.7):
            if rng.random() < chance:
                tensors.append(step(tensors[-1]))
    unread = [tensor for tensor in tensors if not tensor._keras_history.operation._outbound_nodes]
    return randomised(keras.Model(tensors[0], [ops.concatenate([tensors[-1], *unread]), earlier()]))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    model = random_model(np.random.default_rng(seed))
    sparse, taken = fused(model)
    dense = densify(sparse)
    assert any(taken.values()) and len(sparse.operations) < len(model.operations)
    assert sparse.count_params() == model.count_params()
    images = data(model)
    for training in (True, False):  # the second also sees the statistics that the first has left
        want = model(images, training=training)
        for copy in (sparse, dense):
            assert_close(copy(images, training=training), want)
