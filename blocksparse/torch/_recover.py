"""`recover` for PyTorch's modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..pruning import _recovery
from ..pruning._outputs import Outputs
from ..pruning._samples import Array
from ..pruning._structures import Path, floats_in
from ._copies import copy_of
from ._running import OneInput, input_of
from ._state import evaluating, keeping_state


def recover(
    sparse: nn.Module,
    dense: nn.Module,
    data: Any,
    epochs: int = 1,
    *,
    batch_size: int = 32,
    learning_rate: float = 3e-3,
    verbose: bool = True,
) -> _recovery.History:
    """Trains `sparse` in place to match `dense`, with no labels, and keeps its best epoch. That may be none.

    The arguments are those of `blocksparse.recover`. Returns an object whose `history` has `loss` and `val_loss`.
    """
    if not (isinstance(sparse, nn.Module) and isinstance(dense, nn.Module)) or sparse is dense:
        raise TypeError("sparse and dense must be two torch.nn.Module objects")
    weights, teacher = [own for own in sparse.parameters() if own.requires_grad], OneInput(copy_of(dense)[0])
    _recovery.check_weights(weights, list(dense.parameters()))
    with evaluating(sparse, teacher), keeping_state(sparse):  # batch norms keep their statistics, as in inference
        student = _Student(OneInput(sparse), weights)
        return _recovery.recover(
            student, teacher.outputs, data, input_of(dense), epochs, batch_size, learning_rate, verbose
        )


class _Student(_recovery.Student):
    def __init__(self, model: OneInput, weights: list[Tensor]) -> None:
        self._model, self._weights = model, weights

    def predict(self, batch: Array) -> Outputs:
        return self._model.outputs(batch)

    def get_weights(self) -> list[Tensor]:
        return [own.detach().clone() for own in self._weights]

    def set_weights(self, weights: Any) -> None:
        for own, value in zip(self._weights, weights, strict=True):
            own.copy_(value)

    def trainer(self, paths: Sequence[Path], rates: Sequence[float]) -> Callable[[Array, Array], float]:
        """PyTorch has no LAMB. Adam at a rate of 1 gives its direction, which is then scaled to each weight's norm."""
        directions = [
            torch.zeros_like(own, dtype=torch.promote_types(own.dtype, torch.float32)) for own in self._weights
        ]
        adam, steps = torch.optim.Adam(directions, 1.0, (0.9, _recovery.BETA_2), 1e-7), iter(rates)

        def train(batch: Array, targets: Array) -> float:
            with torch.enable_grad():
                for weight in self._weights:
                    weight.requires_grad = True
                outputs = floats_in(self._model(self._model.tensor(batch)))
                rows = torch.hstack([outputs[path].float().reshape(len(batch), -1) for path in paths])
                errors = rows - torch.from_numpy(targets).to(rows)
                loss = torch.where(errors.isfinite(), errors, 0).square().mean()
                gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
            for direction, gradient in zip(directions, gradients, strict=True):
                direction.zero_().grad = gradient.to(direction)
            adam.step()
            rate = next(steps, 0.0)
            for weight, direction in zip(self._weights, directions, strict=True):
                ratio = weight.to(direction).norm() / direction.norm()
                weight.add_((rate * torch.where(ratio.isfinite() & (ratio > 0), ratio, 1) * direction).to(weight))
            return float(loss)

        return train
