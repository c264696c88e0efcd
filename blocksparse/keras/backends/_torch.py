"""The layers on PyTorch, whose ops list the channels first. Moving an axis there and back copies nothing."""

from dataclasses import replace
from typing import Any

import torch
from keras import ops

from ...core._epilogue import Epilogue
from ...torch import _ops, _stock
from ...torch._description import Description
from ...torch._runner import runner_of
from ._common import LayerOp, finish
from ._torch_export import in_stock_operations


class Op(LayerOp):
    can_follow_moves = False

    def start(self) -> None:
        self._runner = runner_of(Description(self.kernel_map, self.window, None, self.options, self.cudnn_rule))
        self.spec = self._runner.spec

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Any, prepare: bool) -> Any:
        axis = images.dim() - 1 if self.channels_last else 1  # TorchScript's ONNX exporter would mishandle -1
        description = self._runner.text
        images, image_size = images.movedim(axis, 1), list(size) if self.is_transposed else []
        epilogue = replace(epilogue, residual=None if epilogue.residual is None else epilogue.residual.movedim(axis, 1))
        if _stock.is_traced_for_onnx():
            return in_stock_operations(self, images, kernel, epilogue).movedim(1, axis)
        if not _ops.needs_derivatives(images, kernel, epilogue.residual, *epilogue.vectors.values()):
            return _ops.infer(description, images, kernel, epilogue, image_size).movedim(1, axis)
        vectors = dict(epilogue.vectors)
        sums = _ops.convolve(description, images, kernel, vectors.pop("bias", None), image_size)
        return finish(sums, replace(epilogue, vectors=vectors), channels_last=False).movedim(1, axis)

    @staticmethod
    def gradients(function: Any, arrays: Any) -> Any:
        tensors = [ops.convert_to_tensor(array).requires_grad_() for array in arrays]
        with torch.enable_grad():
            found = torch.autograd.grad(function(tensors), tensors, materialize_grads=True)
        return list(map(ops.convert_to_numpy, found))

    @staticmethod
    def compiled(function: Any) -> Any:
        return torch.no_grad()(function)
