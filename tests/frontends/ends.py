"""Each front end as one function of NumPy arrays, channels last: the result, and the gradients for a cotangent."""

import os

import numpy as np
import torch

from blocksparse import ChannelMap

DEVICE = os.environ.get("BLOCKSPARSE_TEST_DEVICE", "cpu")  # gpu-check says "cuda"
OVERLAPPING = ChannelMap([([0, 2, 5], [1, 3]), ([2, 3], [3, 4, 0]), ([4], [6])], 7, 8)

if DEVICE == "cuda":
    torch.backends.cudnn.conv.fp32_precision = "ieee"


def tensor(array):
    return torch.from_numpy(np.array(array)).to(DEVICE).requires_grad_(array.dtype.kind == "f")


def _pulled_back(y, cotangent, *sources):
    y = y.movedim(1, -1)
    gradients = torch.autograd.grad(y, sources, tensor(cotangent(y.shape)).to(y))
    return [own.detach().cpu().numpy() for own in (y, *gradients)]


def stock(x, kernel, cotangent, channel_map, size, stride, padding, dilation):
    """PyTorch's own convolution in float64, one block at a time."""
    x, kernel = tensor(x.astype("float64")), tensor(kernel.astype("float64"))
    dense, start = kernel.new_zeros(channel_map.out_channels, channel_map.in_channels, *size), 0
    for inputs, outputs in channel_map.blocks:
        for output in outputs:
            for input in inputs:
                dense[output, input] += kernel[start : (start := start + int(np.prod(size)))].view(size)
    convolve = getattr(torch, f"conv{len(size)}d")
    return _pulled_back(convolve(x.movedim(-1, 1), dense, None, stride, padding, dilation), cotangent, x, kernel)


def on_torch(x, kernel, cotangent, channel_map, size, stride, padding, dilation):
    from blocksparse.torch import BlocksparseConv

    module = BlocksparseConv(channel_map, size, stride, padding, dilation, bias=False)
    x, kernel = tensor(x), tensor(kernel)
    weight = module._from_flat(kernel) if len(kernel) == channel_map.pair_count * np.prod(size) else kernel
    return _pulled_back(torch.func.functional_call(module, {"weight": weight}, x.movedim(-1, 1)), cotangent, x, kernel)


def on_jax(x, kernel, cotangent, channel_map, size, stride, padding, dilation):
    import jax

    from blocksparse.jax import conv

    sides = [(padding, padding)] * len(size)
    with jax.enable_x64():
        y, pull_back = jax.vjp(lambda x, w: conv(x, w, channel_map, size, stride, sides, dilation), x, kernel)
        return [np.asarray(own) for own in (y, *pull_back(cotangent(y.shape).astype(y.dtype)))]


def on_tensorflow(x, kernel, cotangent, channel_map, size, stride, padding, dilation):
    import tensorflow as tf

    from blocksparse.core._spec import Spec
    from blocksparse.lut import Window
    from blocksparse.tensorflow import Convolution, Epilogue

    spec = Spec.for_any_size(
        channel_map, Window(size, stride, dilation, [(padding, padding)] * len(size)), "channels_last"
    )
    x, kernel = tf.Variable(x), tf.Variable(kernel)
    with tf.GradientTape() as tape:
        y = Convolution(**spec.attributes()).fused(x, kernel, Epilogue(), None, False)
    return [own.numpy() for own in (y, *tape.gradient(y, [x, kernel], tf.cast(cotangent(y.shape), y.dtype)))]
