"""All that is not a convolution comes through conversion unchanged, and the source stays as it was."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import densify, sparsify
from tests.keras.helpers import assert_same_results, data, randomised, sparse_layers, stack


def grouped(**options):
    return stock.Conv2D(16, 3, padding="same", groups=2, **options)


class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], name="gain")

    def call(self, inputs):
        return inputs * self.gain


def tangled():
    shared, inner_input = grouped(name="shared"), keras.Input((6, 6, 16))
    inner = keras.Model(inner_input, stock.Add()([shared(inner_input), inner_input]), name="inner")
    chain = keras.Sequential([grouped(), stock.BatchNormalization(), stock.ReLU(), inner], name="chain")
    left, right = (keras.Input((6, 6, 16), name=name) for name in ("left", "right"))
    x = stock.Normalization(name="normalization")(left) * 2 + inner(right)
    x = stock.Lambda(lambda tensor: keras.ops.tanh(tensor))(chain(x, training=False))
    x = Gain()(stock.Activation(lambda tensor: tensor * 3)(shared(inputs=x)))
    outputs = {"image": grouped(name="image")(x), "mean": keras.ops.mean(x, axis=(1, 2))}
    model = randomised(keras.Model({"left": left, "right": right}, outputs, name="tangled"))
    model.get_layer("normalization").finalize_state()
    return model


def test_nested_models_shared_layers_ops_and_custom_layers():
    model = tangled()
    config = model.get_layer("inner").get_config()
    sparse, report = sparsify(model, fold_batch_norm=True, verbose=False, return_report=True)
    dense, images = densify(sparse), {"left": data(model), "right": data(model, seed=2)}

    assert len(sparse_layers(sparse)) == 3 and not sparse_layers(dense)
    assert sparse.count_params() == model.count_params()
    assert sparse.get_layer("shared") is sparse.get_layer("inner").get_layer("shared")
    assert {row.name: row.flops_before for row in report.layers}["shared"] == 3 * 2 * (9 * 8 * 16) * 36
    for training in (False, True):
        for copy in (sparse, dense):
            assert copy.name == "tangled" and copy(images).keys() == {"image", "mean"}
            assert_same_results(copy, model, images, training=training)
    weights = model.get_weights()  # the oldest Keras lets training=True override the chain's own mode
    randomised(sparse, seed=5), randomised(dense, seed=6)
    assert model.get_layer("inner").get_config() == config
    for now, before in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, before)


def test_state_that_saving_would_miss_is_copied_too():
    class Forgetful(Gain):
        def __init__(self, power=1, **kwargs):
            super().__init__(**kwargs)
            self.power = power

        def build(self, shape):
            super().build(shape)
            self._drawn, self.shift = [tf.random.normal(shape[-1:])], tf.Variable(tf.random.normal(()))

        def call(self, inputs):
            return super().call(inputs) ** self.power * self._drawn[0] + self.shift

        def get_config(self):
            return {"name": self.name}

    parts = stock.Conv1D(8, 1, groups=2), Forgetful(power=2), stock.LSTM(4, stateful=True)
    model = randomised(keras.Sequential([keras.Input((3, 8), batch_size=2), *parts]))
    model(data(model))
    assert_same_results(sparsify(model, verbose=False), model)


def test_an_activation_with_weights_is_copied():
    model = stack((6, 6, 16), grouped(activation=stock.PReLU()))
    sparse = sparsify(model, verbose=False)
    copies = sparse, densify(sparse)
    for copy in copies:
        assert_same_results(copy, model)
    assert len({id(weight) for each in (model, *copies) for weight in each.weights}) == 9


def test_features_can_be_taken_from_excluded_and_custom_layers():
    parts = grouped(), stock.BatchNormalization(), stock.ReLU(name="tap"), stock.Lambda(lambda x: -x, name="minus")
    model = stack((6, 6, 16), *parts, stock.Dense(2))
    pair = sparsify(model, exclude="tap", verbose=False), model
    taps = [keras.Model(each.inputs[0], [each.get_layer(name).output for name in ("tap", "minus")]) for each in pair]
    assert_same_results(*taps)


def test_what_is_frozen_regularised_or_constrained_stays_so():
    options = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"}
    base = keras.Sequential([grouped(), stock.BatchNormalization(), grouped(), stock.BatchNormalization()])
    model = stack((5, 5, 16), base, grouped(kernel_constraint="non_neg", **options), stock.Dense(2))
    base.trainable = False
    base.layers[3].trainable = True
    model.layers[1].bias.trainable = model.layers[2].kernel.trainable = False
    sparse = sparsify(model, verbose=False)
    for copy in (sparse, densify(sparse)):
        assert [weight.name for weight in copy.trainable_weights] == [weight.name for weight in model.trainable_weights]
        assert_same_results(copy, model)
        assert float(sum(copy.losses)) == pytest.approx(float(sum(model.losses)), 1e-4)
        assert isinstance(copy.layers[1].kernel_constraint, keras.constraints.NonNeg)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_a_batch_norm_and_relu_are_folded_in_and_come_out_again(policy):
    parts = (
        grouped(dtype=policy),
        stock.BatchNormalization(name="norm", dtype=policy),
        stock.ReLU(name="relu", dtype=policy),
    )
    model = stack((6, 6, 16), *parts, stock.GlobalAveragePooling2D())
    sparse, report = sparsify(model, fold_batch_norm=True, verbose=False, return_report=True)
    assert len(sparse.layers) == 2 and report.layers[0].folded == ("norm", "relu")
    assert len(sparsify(model, verbose=False).layers) == 4
    for copy in (sparse, densify(sparse)):
        assert copy.layers[0].dtype_policy.name == policy
        assert_same_results(copy, model, tolerance=1e-4 if policy == "float32" else 2e-2)


@pytest.mark.parametrize(
    ("after", "folded"),
    [
        (lambda x, norm: stock.ReLU(max_value=6)(norm(x)), 1),
        (lambda x, norm: stock.ReLU()(y := norm(x)) + y, 1),
        (lambda x, norm: stock.Activation("relu")(norm(x)), 2),
        (lambda x, norm: norm(x) + x, 0),
        (lambda x, norm: norm(norm(x)), 0),
        (lambda x, norm: norm(x, training=False), 0),
        (lambda x, norm: stock.BatchNormalization(axis=1)(x), 0),
        (lambda x, norm: stock.BatchNormalization(activity_regularizer="l2")(x), 0),
    ],
)
def test_only_what_nothing_else_sees_is_folded(after, folded):
    images = keras.Input((6, 6, 16))
    model = randomised(keras.Model(images, 2 * after(grouped()(images), stock.BatchNormalization())))
    sparse, report = sparsify(model, fold_batch_norm=True, verbose=False, return_report=True)
    assert len(report.layers[0].folded) == folded
    for training in (False, True, False):
        assert_same_results(sparse, model, training=training)


def test_outputs_keep_their_names():
    images = keras.Input((6, 6, 16))
    model = keras.Model(images, stock.ReLU(name="mask")(stock.BatchNormalization()(grouped()(images))))
    sparse = sparsify(model, fold_batch_norm=True, verbose=False)
    assert sparse.output_names == densify(sparse).output_names == ["mask"]


def test_training_follows_the_same_path_and_the_result_reloads(tmp_path):
    model = stack((6, 6, 16), grouped(), stock.BatchNormalization(momentum=0.5), stock.ReLU(), stock.Dense(16))
    sparse, images = sparsify(model, fold_batch_norm=True, verbose=False), data(model, batch=8)
    for each in (model, sparse):
        each.compile(keras.optimizers.SGD(0.05), "mse")
        each.fit(images, images, batch_size=4, epochs=2, shuffle=False, verbose=0)
    sparse.save(tmp_path / "model.keras")
    assert_same_results(keras.saving.load_model(tmp_path / "model.keras"), model)


@pytest.mark.parametrize("convert", [sparsify, densify])
def test_a_model_that_cannot_be_rebuilt_gets_a_clear_message(convert):
    class Subclassed(keras.Model):
        pass

    class Forgetful(stock.Dense):
        def __init__(self, width, **kwargs):
            super().__init__(width, **kwargs)

    class Tied(keras.layers.Layer):
        def __init__(self, other, **kwargs):
            super().__init__(**kwargs)
            self.other = other

        def call(self, inputs):
            return self.other(inputs)

    dense = stock.Dense(4, name="first")
    for model, message in [
        (Subclassed(), "no input shape" if convert is sparsify else "Subclassed, is neither Functional nor Sequential"),
        (keras.Sequential([grouped()]), "no input shape"),
        (stack((4,), Forgetful(3, name="forgetful")), "'forgetful' cannot be rebuilt from its configuration"),
        (stack((4,), dense, Tied(dense, name="second")), "'first' and 'second' hold the same weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(model)
    with pytest.raises(TypeError, match=r"must be a keras\.Model, got Conv2D"):
        convert(grouped())
