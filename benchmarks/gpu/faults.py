"""Wrong results, told so that one line is enough to start looking for the cause."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from blocksparse.core import CudaTrial


class Fault(NamedTuple):
    layer: str
    candidate: str
    fault: str


def faults_in(layer: str, trials: Iterable[CudaTrial]) -> list[Fault]:
    return [Fault(layer, trial.candidate, trial.fault) for trial in trials if trial.fault]


def first_wrong_element(got: Any, want: Any, allowed: Any) -> str:
    """Of two of PyTorch's tensors. Empty if there is none."""
    is_wrong = ~((got.to(want) - want).abs() <= allowed)  # also catches NaN
    if not is_wrong.any():
        return ""
    place = tuple(is_wrong.nonzero()[0].tolist())
    return (
        f"{int(is_wrong.sum())} of {is_wrong.numel()} wrong, "
        f"first at {list(place)}: {float(got[place]):.6g} for {float(want[place]):.6g}"
    )
