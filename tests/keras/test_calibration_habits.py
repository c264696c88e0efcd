"""Calibration and `recover` of Keras models as people write them."""

import random

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops

from blocksparse import recover, sparsify
from tests.keras.test_calibration import samples

IS_MASKED = np.arange(10) == 0


def model_with(ending, dtype="float32", as_dict=False):
    keras.utils.set_random_seed(0)
    x = keras.Input((4, 16), dtype=dtype, name="image")
    y = stock.Conv1D(16, 1, activation="relu", dtype=dtype, name="conv")(x)
    y = stock.Dense(10, dtype=dtype)(stock.Flatten(dtype=dtype)(y))
    return keras.Model({"image": x} if as_dict else x, ending(y))


PLAIN = model_with(lambda y: y)
IMAGES = samples(PLAIN, 64)


def calibrated(model, data=IMAGES):
    return sparsify(model, 0.5, calibration=data, verbose=False, return_report=True)


def error_of(logits, images, columns=slice(None)):
    got, want = (np.asarray(ops.convert_to_numpy(own), float)[:, columns] for own in (logits, PLAIN(images)))
    return np.sqrt(np.square(got - want).mean()) / want.std()


def odd_outputs(y):
    masked = stock.Lambda(lambda y: ops.where(IS_MASKED, -np.inf, y), (10,))(y)
    return {"classes": ops.argmax(y, 1), "logits": masked, "loss": ops.mean(y)}


def test_the_rest_of_the_outputs_count():
    batches = [{"image": own, "clean": -own} for own in np.split(IMAGES, 8)]
    sparse, report = calibrated(model_with(odd_outputs, as_dict=True), batches)
    held_out = IMAGES[7::8]
    error = error_of(sparse({"image": held_out})["logits"], held_out, ~IS_MASKED)
    assert report.measured.output_change == pytest.approx(error, rel=1e-3) and error < 0.1


def test_recovery_goes_by_the_rest_of_the_outputs():
    dense, images = model_with(odd_outputs), samples(PLAIN, 256)
    sparse = sparsify(dense, 0.5, 4, verbose=False)

    def squared_error():
        got, want = (ops.convert_to_numpy(own(images[::16])["logits"])[:, 1:] for own in (sparse, dense))
        return np.square(got - want).mean()

    before, state = squared_error(), random.getstate()
    errors = recover(sparse, dense, images, 2, batch_size=16, learning_rate=0.02, verbose=False).history["val_loss"]
    assert [errors[0], min(errors)] == pytest.approx([before, squared_error()], rel=1e-3) and min(errors) < before / 2
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("ending", "message"),
    [(lambda y: ops.argmax(y, 1), "no output that can be compared"), (ops.stop_gradient, "no output .* gradient")],
)
def test_with_no_output_left(ending, message):
    with pytest.raises(ValueError, match=message):
        calibrated(model_with(ending))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_precisions(dtype):
    model = model_with(lambda y: y, dtype)
    model.set_weights(PLAIN.get_weights())
    sparse, report = calibrated(model, IMAGES.astype(dtype))
    assert error_of(sparse(IMAGES.astype(dtype)), IMAGES) < 0.1 and report.measured.output_change < 0.1


def test_samples_that_the_input_cannot_hold():
    with pytest.raises(ValueError, match="of type float16, cannot hold"):
        calibrated(model_with(lambda y: y, "float16"), IMAGES * 1e6)


class Counting(stock.Layer):
    def build(self, shape):
        self.calls, self.last = self.add_weight((), "zeros", trainable=False), None
        self.history, self.by_name = [], {}

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.calls.assign_add(1)
        self.last = self.by_name["x"] = x
        self.history.append(x)
        return x


def test_no_trace_is_left():
    model = model_with(Counting(name="counting"))
    for own in model, calibrated(model)[0]:
        layer = own.get_layer("counting")
        assert (float(layer.calls.numpy()), layer.last, len(layer.history), len(layer.by_name)) == (0, None, 0, 0)


def test_recovery_refuses_what_it_cannot_or_must_not_train():
    with pytest.raises(ValueError, match="share 4 weights"):
        recover(keras.Model(PLAIN.input, PLAIN.output), PLAIN, IMAGES)
    frozen = model_with(lambda y: y)
    frozen.trainable = False
    with pytest.raises(ValueError, match="no trainable weights"):
        recover(frozen, PLAIN, IMAGES)
