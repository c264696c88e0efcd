"""Checks, on any back end, that weights and traces never meet blocks that are not their own."""

import copy
import pickle

import keras
import numpy as np
import pytest

from blocksparse import ChannelMap, PruneAndRegrow, for_inference
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose

IMAGES, TARGETS = np.random.default_rng(0).standard_normal((2, 16, 6, 16)).astype("float32")

COPIES = {
    "as they are": lambda w: w,
    "copy": lambda w: w.copy(),
    "np.copy": np.copy,
    "np.array": np.array,
    "np.mean": lambda w: np.mean([w, w], axis=0),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "astype": lambda w: w.astype("float64"),
    "sum": lambda w: sum([w, w]) / 2,
    "stack": lambda w: np.stack([w, w]).mean(axis=0),
    "in place": lambda w: np.zeros_like(w).__iadd__(w),
}


def model_of(seed=0, kind=BlocksparseConv):
    layer = kind(ChannelMap.random(16, 16, 4, 0.5, seed), 3, padding="same", name="sparse")
    return keras.Sequential([keras.Input((6, 16)), layer])


def by_hand(model):
    """The outputs of a `model_of`, from its dense kernel."""
    layer, padded = model.layers[0], np.pad(IMAGES, [(0, 0), (1, 1), (0, 0)])
    kernel = keras.ops.convert_to_numpy(layer.dense_kernel())
    kernel = kernel[::-1].swapaxes(1, 2) if isinstance(layer, BlocksparseConvTranspose) else kernel
    return sum(padded[:, tap : tap + 6] @ kernel[tap] for tap in range(3)) + layer.bias.numpy()


def assert_gives(function, wanted):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(function(IMAGES)), wanted, atol=1e-4)


def move(model, *callbacks, epochs=1):
    before = model.layers[0].channel_map
    model.compile("adam", "mse")
    moving = PruneAndRegrow(0.9, updates=2 * epochs, end_epoch=epochs)
    model.fit(IMAGES, TARGETS, 4, epochs, verbose=0, callbacks=[*callbacks, moving])
    assert model.layers[0].channel_map != before


def check_weights_fit_only_their_own_blocks(folder, kind=BlocksparseConv):
    source, other = model_of(0, kind), model_of(1, kind)
    wanted, untouched = by_hand(source), by_hand(other)
    source.save(folder / "legacy.h5")
    keras.Sequential([keras.Input((6, 16)), source]).save(folder / "nested.h5")
    ways = [
        *(lambda to, own=own: to.set_weights(list(map(own, source.get_weights()))) for own in COPIES.values()),
        lambda to: to.layers[0].set_weights(source.layers[0].get_weights()),
        lambda to: [ours.assign(theirs) for ours, theirs in zip(to.weights, source.weights, strict=True)],
        lambda to: to.load_weights(folder / "legacy.h5"),
        lambda to: to.load_weights(folder / "legacy.h5", by_name=True),
        lambda to: keras.Sequential([keras.Input((6, 16)), to]).load_weights(folder / "nested.h5"),
    ]
    for way in ways:
        way(same := keras.models.clone_model(source))
        assert_gives(same, wanted)
        with pytest.raises(ValueError, match="belong to another channel map"):
            way(other)
        assert_gives(other, untouched)
    assert_gives(keras.saving.load_model(folder / "legacy.h5"), wanted)
    with pytest.raises(ValueError, match="mix kernels of different channel maps"):
        other.set_weights([(a + b) / 2 for a, b in zip(source.get_weights(), other.get_weights(), strict=True)])
    kernel, bias = source.get_weights()
    other.set_weights([keras.ops.convert_to_tensor(kernel), bias])
    np.testing.assert_array_equal(other.get_weights()[0], kernel)
    own = np.array(kernel) + 1
    for model in (source, other):
        model.set_weights([own, bias])
        np.testing.assert_array_equal(model.get_weights()[0], own)


def check_weights_and_functions_across_a_move(folder):
    model = model_of()
    second, clone = keras.Model(model.inputs[0], model.outputs[0]), keras.models.clone_model(model)
    first_weights, first = model.get_weights(), by_hand(model)
    model.save(folder / "first.h5")
    traced, untraced = for_inference(model), for_inference(model)
    for function in (traced, model.predict_on_batch, second.predict_on_batch):
        assert_gives(function, first)
    move(model)
    last_weights, last = model.get_weights(), by_hand(model)
    assert_gives(traced, first)
    assert_gives(untraced, first)
    with pytest.raises(ValueError, match="belong to another channel map"):
        clone.set_weights(last_weights)
    for change, wanted in [
        (lambda: None, last),
        (lambda: model.set_weights(first_weights), first),
        (lambda: model.set_weights(last_weights), last),
        (lambda: model.load_weights(folder / "first.h5"), first),
    ]:
        change()
        assert_gives(model.predict_on_batch, wanted)
        if keras.config.backend() == "tensorflow":
            with pytest.raises(ValueError, match=r"traced before.*compile that model again"):
                second.predict_on_batch(IMAGES)
            second.compile()
        assert_gives(second.predict_on_batch, wanted)


def check_jax_functions():
    import jax

    model = model_of()
    stateless = jax.jit(lambda weights, images: model.stateless_call(weights, [], images)[0])

    def call(images):
        return stateless([own.value for own in model.weights], images)

    ahead = stateless.lower([own.value for own in model.weights], IMAGES).compile()
    with pytest.raises(ValueError, match="compiled ahead of time"):
        move(model)
    del ahead
    closed = jax.jit(lambda images: model(images))

    def look(*_, **__):
        wanted = by_hand(watch.model)
        assert_gives(call, wanted)

    closed(IMAGES)
    move(model, watch := keras.callbacks.LambdaCallback(on_train_batch_end=look))
    assert_gives(call, by_hand(model))
    assert_gives(closed, by_hand(model))
