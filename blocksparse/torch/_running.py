"""Runs a model on samples, and compares results."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..pruning import Measurements
from ..pruning._calibration import MOST_SAMPLES
from ..pruning._measurements import measure
from ..pruning._outputs import Outputs
from ..pruning._samples import Array, Input, read_samples
from ..pruning._structures import floats_in, tensors_in
from ._copies import copy_of
from ._reader import as_array
from ._state import evaluating, keeping_state
from ._twins import CONVOLUTIONS

# Of a result's norm. They are loose, since only a conversion that computes something else is to be found.
_TOLERANCE, _TOLERANCE_IN_HALF = 1e-2, 0.15


class OneInput(nn.Module):
    """Calls a model with one tensor, and leaves its other arguments to their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        first = next(iter(inspect.signature(model.forward).parameters.values()), None)
        self.input_name = first.name if first else None
        self._keyword = first.name if first and first.kind is first.KEYWORD_ONLY else None
        weights = [own for own in model.parameters() if own.is_floating_point()]
        like = next((own for own in weights if own.ndim > 1), weights[0] if weights else torch.empty(0))
        self._like = like.new_empty(0)

    def forward(self, images: Tensor) -> Any:
        return self.model(**{self._keyword: images}) if self._keyword else self.model(images)

    def tensor(self, array: Array) -> Tensor:
        return as_tensor(array, self._like)

    def outputs(self, batch: Array) -> Outputs:
        return {path: as_array(own) for path, own in floats_in(self(self.tensor(batch))).items()}

    def try_on(self, sample: Array) -> None:
        try:
            self.outputs(sample)
        except Exception as problem:  # a user's forward can raise anything
            raise ValueError(
                f"the model refuses samples of shape {sample.shape[1:]}: {problem}\nCalibration calls it with one "
                "tensor. If it needs more, or a dict, wrap it in a module that supplies them."
            ) from problem


def as_tensor(array: Array, like: Tensor) -> Tensor:
    tensor = torch.tensor(np.asarray(array, order="C"), device=like.device)
    return tensor.to(like.dtype) if tensor.is_floating_point() else tensor


def samples_for(model: nn.Module, data: Any) -> Array:
    with keeping_state(model):  # a loader draws random numbers, even if it does not shuffle
        return read_samples("calibration", data, input_of(model), MOST_SAMPLES)


def input_of(model: nn.Module) -> Input:
    """A model does not say what it takes, so a copy of it is tried on each shape that comes."""
    trial, answers = OneInput(copy_of(model)[0]), dict[Any, bool]()
    is_batched: list[bool] = []  # for each call of a convolution, which would also take a single sample

    def note(module: nn.Module, inputs: Any) -> None:
        is_batched.extend(own.ndim == len(module.kernel_size) + 2 for own in inputs[:1])

    def takes(batch: Array) -> bool:
        if (kind := (batch.shape[1:], batch.dtype)) not in answers:
            is_batched.clear()
            try:
                with evaluating(trial), keeping_state(trial):
                    trial(trial.tensor(batch[:1]))
                answers[kind] = any(is_batched) or not is_batched
            except Exception:  # a user's forward can raise anything
                answers[kind] = False
        return answers[kind]

    for module in trial.modules():
        if isinstance(module, CONVOLUTIONS):
            module.register_forward_pre_hook(note)
    return Input(name=trial.input_name, takes=takes)


def difference_of(got: Any, want: Any) -> str:
    """How the tensors in one result differ from those in another by more than rounding, or nothing."""
    got, want = tensors_in(got), tensors_in(want)
    if [(path, own.shape, own.dtype) for path, own in got.items()] != [
        (at, own.shape, own.dtype) for at, own in want.items()
    ]:
        return "the results have other shapes or types"
    is_half = any(own.dtype in (torch.float16, torch.bfloat16) for own in want.values())
    tolerance = _TOLERANCE_IN_HALF if is_half or torch.is_autocast_enabled("cpu") else _TOLERANCE
    for new, old in zip(floats_in(got).values(), floats_in(want).values(), strict=True):
        change, size = (
            np.linalg.norm(np.nan_to_num(own, posinf=0, neginf=0)) for own in (as_array(new - old), as_array(old))
        )
        if change > tolerance * size:
            return f"a result moves by {change / (size or 1):.1%}"
    return ""


def measure_modules(before: nn.Module, after: nn.Module, samples: Array) -> Measurements:
    """Runs copies, so that neither model keeps anything of it."""
    copies = [OneInput(copy_of(model)[0]) for model in (before, after)]
    with evaluating(*copies):
        return measure(copies[0].outputs, copies[1].outputs, samples, partial(keeping_state, *copies))
