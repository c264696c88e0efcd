"""Weights and traced functions that meet other blocks than their own give right values, or an error."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.keras import other_blocks
from tests.keras.other_blocks import IMAGES, assert_gives, by_hand, model_of, move


@pytest.mark.parametrize("kind", [BlocksparseConv, BlocksparseConvTranspose])
def test_weights_fit_only_their_own_blocks(tmp_path, kind):
    other_blocks.check_weights_fit_only_their_own_blocks(tmp_path, kind)


def test_weights_and_functions_across_a_move(tmp_path):
    other_blocks.check_weights_and_functions_across_a_move(tmp_path)


def test_a_kernels_array_computes_as_a_plain_one():
    kernel = model_of().get_weights()[0]
    for compute in [
        *(np.sum, np.linalg.norm, np.argsort, np.median, np.modf, repr, lambda w: w.max(), lambda w: w @ w),
        *(lambda w: w[w > 0], lambda w: np.where(w > 0, w, 0), lambda w: np.concatenate([w, w]), lambda w: w.tolist()),
        lambda w: np.multiply(w, 2, out=np.empty(w.shape)),
    ]:
        got, want = compute(kernel), compute(np.array(kernel))
        assert isinstance(got, type(want))
        np.testing.assert_array_equal(got, want, strict=True)


def test_each_kind_of_trace_stops_after_a_move_and_an_export_keeps_its_values(tmp_path):
    model, spec = model_of(), tf.TensorSpec(IMAGES.shape)
    first, inner = by_hand(model), tf.function(model)

    def gradient_too(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = inner(images)
        return outputs + 0 * tape.gradient(outputs, images)

    def in_a_branch(function):
        return tf.function(lambda images: tf.cond(tf.reduce_max(images) > 0, lambda: function(images), lambda: images))

    functions = [
        inner,
        tf.function(model, jit_compile=True),
        tf.function(model, input_signature=[tf.TensorSpec([None, None, 16])]),
        tf.function(model).get_concrete_function(spec),
        tf.function(gradient_too),
        tf.function(lambda images: model.stateless_call([tf.identity(own) for own in model.weights], [], images)[0]),
        in_a_branch(model),
        in_a_branch(inner),
        tf.function(lambda images: tf.map_fn(inner, images[None])[0]),
    ]
    for function in functions:
        assert_gives(function, first)
    model.export(tmp_path / "before", verbose=False)
    before = tf.saved_model.load(tmp_path / "before")
    norm = tf.function(lambda: tf.norm(model.layers[0].kernel))
    norm()
    move(model)
    assert float(norm()) == pytest.approx(np.linalg.norm(model.get_weights()[0]), rel=1e-5)
    for function in [*functions, tf.function(lambda images: inner(images))]:
        with pytest.raises(ValueError, match="traced before a block-sparse layer's blocks moved"):
            function(IMAGES)
    model.export(tmp_path / "after", verbose=False)
    after = tf.saved_model.load(tmp_path / "after")
    assert_gives(before.serve, first)
    assert_gives(after.serve, by_hand(model))
    assert_gives(tf.function(model), by_hand(model))


def test_a_checkpoint_across_a_move_is_right_or_an_error(tmp_path):
    checkpoint = tf.train.Checkpoint(layer=(model := model_of()).layers[0])
    before = checkpoint.save(tmp_path / "checkpoint")
    move(model)
    after, wanted = checkpoint.save(tmp_path / "checkpoint"), by_hand(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="another channel map"):
        checkpoint.restore(before)
    checkpoint.restore(after)
    assert_gives(model, wanted)


def test_blocks_stay_while_a_dataset_holds_them():
    model = model_of()
    features = tf.data.Dataset.from_tensors(IMAGES).map(model)
    with pytest.raises(ValueError, match="Dataset calls their layer"):
        move(model)
    assert_gives(lambda _: features.get_single_element(), by_hand(model))


def test_a_frozen_layers_kernel_can_be_unfrozen():
    layer = BlocksparseConv(model_of().layers[0].channel_map, 3, trainable=False, name="frozen")
    keras.Sequential([keras.Input((6, 16)), layer])
    assert not layer.trainable_weights and [own.path for own in layer.weights] == [
        layer.bias.path.replace("bias", "kernel"),
        layer.bias.path,
    ]
    layer.trainable = True
    assert len(layer.trainable_weights) == 2
