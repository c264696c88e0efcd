"""A layer's call in PyTorch's own operations, for its ONNX exporters."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from ...core._epilogue import Epilogue
from ...core._standard import StockWeight
from ...torch import _stock
from ._common import LayerOp, finish


def in_stock_operations(op: LayerOp, images: Any, kernel: Any, epilogue: Epilogue) -> Any:
    """The images and the residual list their channels first."""
    stock, window = StockWeight(op.kernel_map, op.window.filter_size), op.window
    if (flat := _stock.stored_values(kernel)) is not None:
        weight = _stock.constant(stock.of(flat), images)
    else:
        by_pair = functional.pad(kernel.to(images.dtype).reshape(-1, window.taps), (0, 0, 0, 1))
        first, *others = (by_pair[torch.from_numpy(row).to(kernel.device, torch.int64)] for row in stock.sources())
        weight = sum(others, first).reshape(stock.shape)
    vectors = {
        name: own if own.dtype == images.dtype else own.to(images.dtype) for name, own in epilogue.vectors.items()
    }
    if op.is_transposed:
        cuts = window.padding_on(window.dilated_size)
        sums = _stock.convolve_transposed(images, weight, vectors.get("bias"), window, cuts, stock.groups)
    else:
        sums = _stock.convolve(images, weight, vectors.get("bias"), window, stock.groups)
    if "variance" in vectors:
        mean, variance, gamma, beta = (vectors.get(name) for name in ("mean", "variance", "gamma", "beta"))
        sums = functional.batch_norm(sums, mean, variance, gamma, beta, eps=epilogue.epsilon)
    return finish(sums, replace(epilogue, vectors={}), channels_last=False)
