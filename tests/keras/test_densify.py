"""densify gives stock layers that compute the same, also in TFLite."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import ChannelMap, densify, sparsify
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.cases import random_map
from tests.keras.helpers import assert_same_results, data, stack


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    rank, is_transposed, channels_last = 1 + seed % 3, seed % 2, seed % 5 > 0
    channel_map = ChannelMap.depthwise(3, 2) if seed % 4 == 0 else random_map(rng)
    size, strides, dilations = (rng.integers(1, top, rank) for top in (4, 4, 3))
    padding = ["valid", "same", "causal" if rank == 1 else "same", rng.integers(-1, 3, (rank, 2)).tolist()][
        rng.integers(4)
    ]
    options = {"output_padding": rng.integers(strides)} if is_transposed and rng.random() < 0.5 else {}
    if seed % 7 < 2:
        options["batch_norm"] = keras.layers.BatchNormalization(-1 if channels_last else 1, scale=seed % 7 == 0)
    kind = BlocksparseConvTranspose if is_transposed else BlocksparseConv
    data_format, image = "channels_last" if channels_last else "channels_first", [None if seed % 6 else 8] * rank
    layer = kind(
        channel_map, size, strides, padding, data_format, dilations, "tanh", seed % 3 > 0, name="it", **options
    )
    model = stack((*image, channel_map.in_channels) if channels_last else (channel_map.in_channels, *image), layer)
    dense = densify(model)
    assert all(type(part).__module__.startswith("keras.") for part in dense.layers)
    assert all(getattr(part, "data_format", "channels_last") == "channels_last" for part in dense.layers)
    assert dense.layers[-1].name == "it"
    assert_same_results(dense, model)


def test_channels_first_may_be_the_default(monkeypatch):
    monkeypatch.setattr("keras.src.backend.config._IMAGE_DATA_FORMAT", "channels_first")
    model = stack((4, 9), BlocksparseConv(ChannelMap.grouped(4, 6, 2), 3, padding=[(2, -1)], activation="softmax"))
    assert_same_results(densify(model), model)


def test_a_depthwise_map_stays_small():
    model = stack((6, 6, 8), BlocksparseConv(ChannelMap.depthwise(8, 2), 3, strides=2))
    assert densify(model).count_params() == model.count_params()


def test_batch_norms_may_share_a_name_and_differ_from_their_layer_in_precision():
    norms = [keras.layers.BatchNormalization(name="norm") for _ in range(2)]
    # A bias would dwarf these small sums, and normalising would then magnify float16's rounding.
    options = {"use_bias": False, "dtype": "mixed_float16"}
    parts = [BlocksparseConv(ChannelMap.grouped(4, 4, 2), 1, batch_norm=norm, **options) for norm in norms]
    model = stack((5, 4), *parts)
    assert_same_results(densify(model), model, tolerance=1e-2, training=True)


@pytest.mark.parametrize(
    ("norm", "message"),
    [(True, "batch_norm must be a keras"), (keras.layers.BatchNormalization(axis=1), "channels' axis, -1, got axis 1")],
)
def test_bad_batch_norms(norm, message):
    with pytest.raises(ValueError, match=message):
        stack((5, 4), BlocksparseConv(ChannelMap.depthwise(4), 1, batch_norm=norm))


def test_a_layer_inside_a_custom_one_is_refused():
    wrapped = keras.layers.SpectralNormalization(BlocksparseConv(ChannelMap.depthwise(2), 1, name="inner"))
    with pytest.raises(ValueError, match="'inner' cannot be replaced"):
        densify(stack((3, 4, 2), wrapped))


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_a_pruned_model_runs_in_tflite():
    stock = keras.layers
    model = stack(
        (12, 12, 3),
        stock.Conv2D(64, 3, activation="relu"),
        *(stock.Conv2D(64, 3, 2, "same"), stock.BatchNormalization(), stock.ReLU()),
        stock.Conv2D(64, 3, padding="same", groups=4),
        stock.DepthwiseConv2D(3),
        stock.Conv2DTranspose(32, 4, 2, "same"),
    )
    sparse = sparsify(model, 0.25, fold_batch_norm=True, verbose=False)
    assert [type(layer) for layer in sparse.layers[1:]] == [*[BlocksparseConv] * 3, BlocksparseConvTranspose]
    interpreter = tf.lite.Interpreter(model_content=tf.lite.TFLiteConverter.from_keras_model(densify(sparse)).convert())
    interpreter.allocate_tensors()
    images = data(model, batch=1)
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], images)
    interpreter.invoke()
    got, want = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), sparse(images).numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
