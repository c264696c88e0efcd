"""The block-sparse convolution layer."""

import keras

from ...lut import ChannelMap, Window
from ..backends import Shape
from ._base import BaseConv


@keras.saving.register_keras_serializable(package="blocksparse")
class BlocksparseConv(BaseConv):
    """A convolution in 1 to 3 dimensions that connects only the channels in the blocks of a map.

    It takes the arguments of `keras.layers.Conv2D`, with the map in place of `filters` and `groups`, and gives the
    values that Keras's layer would with `dense_kernel()`. The rank comes from the input, whose batch and image sizes
    may be unknown until run time.

    `layer(x, residual=shortcut)` gives `activation(batch_norm(convolution(x) + bias) + shortcut)`, where `shortcut`
    has the output's shape. In inference that is one op, which packs the weights once.

    Args:
        channel_map: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        kernel_size: A number for all image axes, or one for each. So are `strides` and `dilation_rate`, and both of
            those may exceed 1 together.
        padding: "valid", "same", "causal" in 1-D, or `((before, after), ...)`. Negative padding crops.
        data_format: "channels_last" or "channels_first". The default is Keras's.
        activation: "relu", "relu6", "leaky_relu", "silu", "hard_silu" and "gelu" run inside the convolution, as do
            `ReLU` and `LeakyReLU` layers that compute one of them. Any other runs after it.
        kernel_initializer: Glorot, He and the other variance-scaling ones use each channel's real fan-in and fan-out.
            Any other that depends on shape sees Keras's layout, as do `kernel_regularizer` and `kernel_constraint`.
        batch_norm: A `BatchNormalization` layer, to run between the bias and the activation. Outside training it is
            folded into a scale and a bias, and takes no pass over the images.
        cudnn_prefer: "fastest", "autotune", "limited_workspace" or "no_workspace". No effect on the CPU.
        workspace_byte_limit: The most scratch memory for cuDNN, copies included. No effect on the CPU.
        cudnn_rule: A `CudnnRule`, to change which blocks go to cuDNN. No effect on the CPU.
        algorithm: "auto", or "direct" for plain sums of products, so that zeros stay zeros and signs hold.
        lora_rank: With `lora_alpha`, as in `Conv2D`. The update is restricted to the blocks.

    Attributes:
        kernel: The blocks' weights alone, flat: block after block, each `(outputs, inputs, *kernel_size)`.

    >>> layer = BlocksparseConv(ChannelMap.grouped(32, 64, groups=4), 3, strides=2, padding="same", activation="relu")
    >>> tuple(layer(keras.ops.zeros([8, 28, 28, 32])).shape), layer.count_params()
    ((8, 14, 14, 64), 4672)
    """

    def _kernel_map(self) -> ChannelMap:
        return self.channel_map

    def _output_size(self, window: Window, image_size: Shape) -> Shape:
        if None not in image_size:
            return window.on(image_size).output_size
        return tuple(None if size is None else _axis_size(window, axis, size) for axis, size in enumerate(image_size))


def _axis_size(window: Window, axis: int, size: int) -> int:
    padding = "same" if window.padding == "same" else [window.padding[axis]]
    alone = Window(window.filter_size[axis], window.strides[axis], window.dilations[axis], padding)
    return alone.on(size).output_size[0]
