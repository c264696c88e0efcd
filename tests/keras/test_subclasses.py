"""A subclass of a Functional or Sequential model is converted, and keeps its class and what that adds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as stock

from blocksparse import densify, sparsify
from tests.keras.helpers import assert_same_results, data, randomised, sparse_layers, stack
from tests.keras.training import Chain, check_a_trainer_stays_one


class Stepping:
    def train_step(self, data):
        return super().train_step(data) | {"own": 7.0}


class Trainer(Stepping, keras.Model):
    pass


class Sequence(Stepping, keras.Sequential):
    def __init__(self, width):
        super().__init__([keras.Input((6, width)), *parts()])


def parts():
    return stock.Conv1D(32, 1, groups=2, name="first"), stock.BatchNormalization(), stock.ReLU(), stock.Conv1D(32, 1)


def trainer():
    x = inputs = keras.Input((6, 32))
    for layer in parts():
        x = layer(x)
    return randomised(Trainer(inputs, x))


@pytest.mark.parametrize("make", [trainer, lambda: randomised(Sequence(32))])
@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"density": 0.5, "calibration": np.random.rand(16, 6, 32)}])
def test_it_keeps_its_training_step(make, options):
    sparse = sparsify(model := make(), verbose=False, **options)
    assert type(sparse) is type(model) is type(densify(sparse)) and sparse_layers(sparse)
    assert_same_results(sparse, densify(sparse) if "density" in options else model)
    sparse.compile("sgd", "mse", run_eagerly=True)
    assert sparse.train_on_batch(data(model), data(model), return_dict=True)["own"] == 7


def test_it_has_metrics_and_weights_of_its_own():
    check_a_trainer_stays_one()


def test_it_is_saved_and_may_be_nested(tmp_path):
    model = stack((6, 32), trainer(), Chain([keras.Input((6, 32)), stock.Conv1D(32, 1, groups=2)]))
    for original in model, model.layers[0]:
        sparsify(original, verbose=False).save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras", {"Trainer": Trainer, "Chain": Chain})
        assert len(sparse_layers(loaded)) == 1 + (original is model)
        assert_same_results(loaded, original)


def test_its_attributes_name_the_new_layers_with_the_old_results():
    model = trainer()
    model.parts = {"first": model.get_layer("first")}
    model.features = keras.Model(model.input, model.layers[2].output)
    model.teacher = stack((6, 32), stock.Dense(3))
    sparse = sparsify(model, fuse=True, verbose=False)
    assert sparse.parts["first"] is sparse.get_layer("first") is sparse.features.layers[1] in sparse_layers(sparse)
    assert len(sparse.weights) == len(model.weights) and not set(map(id, sparse.weights)) & set(map(id, model.weights))
    for pick in (lambda own: own.parts["first"], lambda own: own.features, lambda own: own.teacher, lambda own: own):
        assert_same_results(pick(sparse), pick(model), data(model))


def test_no_method_that_it_holds_runs_the_old_model():
    model = trainer()
    model.step = model.train_step
    sparse = sparsify(model, verbose=False)
    assert sparse.step.__self__ is sparse
    model.step = tf.function(model.train_step)
    with pytest.raises(ValueError, match="would go on running the old layers"):
        sparsify(model, verbose=False)


def test_one_whose_constructor_builds_its_layers_writes_no_file_that_cannot_open(tmp_path):
    class Network(keras.Model):
        def __init__(self, groups=2):
            inputs = keras.Input((6, 32))
            super().__init__(inputs, stock.Conv1D(32, 1, groups=groups)(inputs))

    sparse = sparsify(model := Network(), verbose=False)
    assert_same_results(sparse, model)
    with pytest.raises(ValueError, match="would build the old ones"):
        sparse.save(tmp_path / "model.keras")


def test_one_with_a_call_of_its_own_is_refused():
    class Doubling(keras.Sequential):
        def call(self, inputs):
            return 2 * super().call(inputs)

    with pytest.raises(ValueError, match="replaces the call"):
        sparsify(Doubling([keras.Input((6, 32)), *parts()]))
