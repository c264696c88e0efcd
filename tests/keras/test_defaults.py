"""What people do with a converted model's layers works, or is an error."""

import keras
import numpy as np
import pytest
from keras import layers as stock

from blocksparse import densify, sparsify
from tests.keras.helpers import assert_same_results, data, stack


def network():
    parts = stock.Conv1D(32, 1, name="first"), stock.BatchNormalization(), stock.ReLU(), stock.Conv1D(32, 1)
    return stack((6, 32), *parts)


@pytest.mark.parametrize("calibration", [{}, {"fuse": None}, {"fuse": False}], ids=repr)
def test_the_usual_loop_leaves_no_batch_norm_training(calibration):
    model = network()
    options = calibration and calibration | {"calibration": data(model, 16)}
    sparse = sparsify(model, 0.25, 4, verbose=False, **options)
    norms = [layer for layer in sparse.layers if isinstance(layer, stock.BatchNormalization)]
    assert len(norms) == (calibration != {"fuse": None}) and all(norm.trainable for norm in [*norms, model.layers[1]])
    for norm in norms:
        norm.trainable = False
    before = sparse.get_weights()
    sparse(data(model), training=True)
    assert all(map(np.array_equal, before, sparse.get_weights()))


@pytest.mark.parametrize("option", ["fuse", "fold_batch_norm"])
def test_batch_norms_are_folded_on_request_and_still_train(option):
    assert sparsify(network(), 0.25, verbose=False, **{option: True}).layers[0].batch_norm.trainable


def test_features_never_come_in_another_order(tmp_path):
    model, rng = network(), np.random.default_rng(0)
    groups = rng.permutation(32) % 4
    model.layers[0].kernel.assign(rng.standard_normal((1, 32, 32)) * (1e-7 + (groups[:, None] == groups)))
    model.layers[3].kernel.assign(model.layers[0].kernel)
    sparsify(model, 0.25, 8, fuse=True, verbose=False).save(tmp_path / "model.keras")
    features = keras.Model(model.inputs[0], model.layers[2].output)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    keras.Model(loaded.inputs[0], loaded.get_layer("first").output).save(tmp_path / "features.keras")
    assert_same_results(keras.saving.load_model(tmp_path / "features.keras"), features)
    assert not np.allclose(loaded.layers[0](data(model)), features(data(model)), atol=0.1)  # it was reordered
    dense = densify(loaded)
    assert_same_results(keras.Model(dense.inputs[0], dense.get_layer("first").output), features)
    for own in (loaded, dense):
        assert_same_results(own, model)
