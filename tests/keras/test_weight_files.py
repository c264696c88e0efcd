"""Saved weights belong to one channel map, and damaged files say so."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import ChannelMap, layers
from blocksparse.lut import inspector
from tests.tensorflow.oracle import normal

IMAGES = normal(2, 5, 5, 8).astype(np.float32)
GROUPED, SHUFFLED = ChannelMap.grouped(8, 8, 2), ChannelMap.shuffled(8, 8, 2)


def model_of(channel_map=GROUPED, kernel_size=3, kind=layers.BlocksparseConv):
    return keras.Sequential([keras.Input((5, 5, 8)), kind(channel_map, kernel_size, padding="same", name="sparse")])


def by_keras(name, **options):
    def move(source, target, folder):
        source.save(folder / name) if name.endswith(".keras") else source.save_weights(folder / name, **options)
        target.load_weights(folder / name)

    return move


def by_checkpoint(source, target, folder, **options):
    checkpoint = tf.train.Checkpoint(model=source)
    path = checkpoint.save(folder / "checkpoint", tf.train.CheckpointOptions(**options))
    checkpoint.sync()
    tf.train.Checkpoint(model=target).restore(path).assert_consumed()


WAYS = {
    "weight file": by_keras("m.weights.h5"),
    "shards": by_keras("m.weights.json", max_shard_size=1.2e-6),
    "model file": by_keras("m.keras"),
    "checkpoint": by_checkpoint,
    "asynchronous checkpoint": lambda *arguments: by_checkpoint(*arguments, enable_async=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_weights_load_only_into_their_own_map(tmp_path, way):
    source, same = model_of(), model_of(kernel_size=(3, 3))
    WAYS[way](source, same, tmp_path)
    np.testing.assert_array_equal(same(IMAGES), source(IMAGES))
    for other in model_of(SHUFFLED), model_of(GROUPED.blocks[::-1]), model_of(kernel_size=(1, 9)):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="belong to another channel map"):
            WAYS[way](source, other, tmp_path)


def test_skip_mismatch_leaves_such_a_layer_as_it_was(tmp_path):
    model_of().save_weights(tmp_path / "m.weights.h5")
    other = model_of(SHUFFLED)
    before = other(IMAGES)
    with pytest.warns(UserWarning, match="another channel map"):
        other.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
    np.testing.assert_array_equal(other(IMAGES), before)


def test_a_checkpoint_may_be_restored_before_the_layer_is_built(tmp_path):
    source, late = model_of().layers[0], layers.BlocksparseConv(GROUPED, 3, padding="same")
    tf.train.Checkpoint(layer=late).read(tf.train.Checkpoint(layer=source).write(tmp_path / "checkpoint"))
    np.testing.assert_array_equal(late(IMAGES), source(IMAGES))


def test_a_saved_model_that_holds_the_layer_itself(tmp_path):
    module = tf.Module()
    module.layer = model_of().layers[0]
    module.serve = tf.function(lambda images: module.layer(images), input_signature=[tf.TensorSpec(IMAGES.shape)])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.serve(IMAGES), module.serve(IMAGES))


@pytest.mark.parametrize("kind", [layers.BlocksparseConv, layers.BlocksparseConvTranspose])
def test_what_gives_the_weights_their_meaning_is_fixed_by_the_build(kind):
    layer = kind(SHUFFLED, 3)
    layer.channel_map = GROUPED
    layer.build(IMAGES.shape)
    layer.channel_map = ChannelMap.grouped(8, 8, 2)
    for name, value in {"channel_map": SHUFFLED, "kernel_size": (1, 9), "data_format": "channels_first"}.items():
        with pytest.raises(AttributeError, match=f"is built, and its weights belong to its {name}"):
            setattr(layer, name, value)
    assert layer.get_config()["channel_map"] == GROUPED.to_config()


def test_other_arguments_take_effect_as_they_do_in_keras():
    layer, stock = model_of().layers[0], keras.layers.Conv2D(8, 3, padding="same")
    stock.build(IMAGES.shape)
    stock.set_weights([layer.dense_kernel(), layer.bias])
    for own in (layer, stock):
        own.strides, own.padding = (2, 1), "valid"
    np.testing.assert_allclose(layer(IMAGES), stock(IMAGES), atol=1e-5)


@pytest.mark.parametrize("damage", ["missing", None, [], {}, "cut"], ids=repr)
def test_a_damaged_model_file(tmp_path, damage):
    model_of().save(tmp_path / "sound.keras")
    path = tmp_path / "damaged.keras"
    with zipfile.ZipFile(tmp_path / "sound.keras") as sound, zipfile.ZipFile(path, "w") as damaged:
        config = json.loads(sound.read("config.json"))
        own = config["config"]["layers"][1]["config"]
        own.pop("channel_map") if damage == "missing" else own.update(channel_map=damage)
        for name in sound.namelist():
            damaged.writestr(name, json.dumps(config) if name == "config.json" else sound.read(name))
    if damage == "cut":
        path.write_bytes((tmp_path / "sound.keras").read_bytes()[:-100])
    else:
        with pytest.raises((TypeError, ValueError), match="channel map is missing or damaged"):
            keras.saving.load_model(path)
    with pytest.raises(ValueError, match=r"damaged\.keras: .*(is damaged|or damaged)"):
        inspector.load(path)
