"""Exports Keras layers to ONNX on the back end of this process. Takes the core library and a folder."""

import math
import sys
from collections import Counter
from pathlib import Path

from blocksparse.core import _c_api

_c_api.CORE_LIBRARY = Path(sys.argv[1])

import keras  # noqa: E402
import numpy as np  # noqa: E402

from blocksparse import ChannelMap, sparsify  # noqa: E402
from blocksparse.layers import BlocksparseConv as Conv  # noqa: E402
from blocksparse.layers import BlocksparseConvTranspose as Transpose  # noqa: E402
from tests.frontends.onnx_files import assert_gives, products_in  # noqa: E402

RNG, PATH = np.random.default_rng(0), str(Path(sys.argv[2]) / "model.onnx")
OVERLAPPING = ChannelMap([([0, 2], [1, 3]), ([1, 2], [0, 3])], 4, 4)  # 7 pairs, an unread input and an unfed output
GROUPED, DEPTHWISE = ChannelMap.grouped(4, 6, 2), ChannelMap.depthwise(4, 2)
GROUPS_AND_PAIRS = {OVERLAPPING: (1, 7), GROUPED: (2, 12), DEPTHWISE: (4, 8)}
Norm = keras.layers.BatchNormalization


def check(shapes, layers_by_input, sizes):
    inputs = [keras.Input(shape[1:], shape[0]) for shape in shapes]
    outputs, products = [], Counter()
    for x, layers in zip(inputs, layers_by_input, strict=True):
        for layer in layers:
            outputs.append(layer(x, residual=x) if layer.name == "shortcut" else layer(x))
            groups, pairs = GROUPS_AND_PAIRS[layer.channel_map]
            taps = math.prod(np.broadcast_to(layer.kernel_size, layer.rank))
            products[groups, "computed" if layer.lora_rank else pairs * taps] += 1
    model = keras.Model(inputs, outputs)
    model.set_weights([RNG.uniform(0.1 if "variance" in own.path else -1, 1, own.shape) for own in model.weights])
    for size in sizes:
        images = [RNG.normal(size=[n or size + i for i, n in enumerate(own)]).astype("float32") for own in shapes]
        wanted = list(map(keras.ops.convert_to_numpy, model(images)))
        if size == sizes[0]:
            model.export(PATH, format="onnx", verbose=False)
        assert_gives(PATH, images, wanted)
    missing = products - Counter(products_in(PATH))
    assert all(count == "computed" for _, count in missing), missing


def check_a_calibrated_model():
    keras.utils.set_random_seed(0)
    start = keras.Input((6, 6, 32))
    x = keras.layers.ReLU()(Norm()(keras.layers.Conv2D(32, 3, 2, "same")(start)))
    x = keras.layers.ReLU()(keras.layers.Conv2D(32, 1)(x) + x)
    images = RNG.normal(size=(16, 6, 6, 32)).astype("float32")
    model = sparsify(keras.Model(start, x), density=0.25, block=8, calibration=images, verbose=False)
    wanted = keras.ops.convert_to_numpy(model(images))
    model.export(PATH, format="onnx", verbose=False)
    assert_gives(PATH, [images], [wanted])
    layers = [layer for layer in model.layers if isinstance(layer, Conv)]
    assert [count for _, count in products_in(PATH)] == [math.prod(layer.kernel.shape) for layer in layers]


def on_images():
    return [
        Conv(OVERLAPPING, 3, padding="same", batch_norm=Norm(), activation="relu", name="shortcut"),
        Conv(GROUPED, (3, 2), 2, "same", batch_norm=Norm(center=False, scale=False), activation="relu6"),
        Conv(DEPTHWISE, 2, (3, 1), "same", activation="leaky_relu", use_bias=False),
        Conv(OVERLAPPING, 1, activation="tanh", lora_rank=2),
        Transpose(OVERLAPPING, (3, 2), 2, "same", batch_norm=Norm(), activation="gelu"),
        Transpose(GROUPED, 2, 3, activation="hard_silu"),
        Transpose(DEPTHWISE, 3, 2, ((-1, 2), (1, -3))),
    ]


def cropping():
    return [Conv(OVERLAPPING, 2, padding=((2, -1), (-1, 0)), dilation_rate=2, activation="silu")]


def on_sequences():
    return [
        Conv(OVERLAPPING, 3, padding="causal", dilation_rate=2, data_format="channels_first"),
        Conv(GROUPED, 3, 2, "same", dilation_rate=2, data_format="channels_first"),
        Transpose(OVERLAPPING, 4, 3, "same", output_padding=2, data_format="channels_first"),
    ]


def on_volumes():
    return [Conv(OVERLAPPING, (1, 2, 3), (2, 1, 1), "same"), Transpose(GROUPED, 2, (1, 2, 2))]


# On PyTorch, Keras traces with 1 for each unknown size, which every layer must take.
check([(None, None, None, 4), (None, 4, None)], [on_images(), on_sequences()], [4, 5, 6])
check([(2, 6, 5, 4), (2, 4, 8), (2, 3, 4, 5, 4)], [on_images() + cropping(), on_sequences(), on_volumes()], [1])
check_a_calibrated_model()
