"""`for_inference` against the model that it is made from."""

import keras
import pytest
from keras import layers as stock

from blocksparse import for_inference, sparsify
from tests.keras.helpers import assert_close, data, randomised, stack
from tests.tensorflow import counts


def test_it_keeps_the_weights_of_its_day_reads_no_variable_and_packs_once():
    dense = stack((None, 6, 16), stock.Conv2D(16, 3, groups=2), stock.BatchNormalization(), stock.Dropout(0.5))
    sparse, images = sparsify(dense, verbose=False), data(dense)
    infer = for_inference(sparse)
    randomised(sparse, seed=5)
    assert_close(infer(images), dense(images))
    before = counts.packing_calls()
    infer(images)
    assert counts.packing_calls() == before and not infer.get_concrete_function(images).captured_inputs
    assert_close(infer(images[:1, :5]), dense(images[:1, :5]))


def test_it_needs_a_built_model():
    with pytest.raises(ValueError, match="is not built"):
        for_inference(keras.Sequential([stock.Dense(1)]))
    with pytest.raises(TypeError, match=r"must be a keras\.Model, got Dense"):
        for_inference(stock.Dense(1))
