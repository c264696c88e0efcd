"""A convolution has three tensors, its input, filter and output, and each is one of the passes on the other two."""

from typing import Any

# Each pass's source, operand and result. A tensor and its gradient share a letter.
_TENSORS = {"fprop": "xwy", "bprop": "ywx", "updat": "xyw"}


def gradient_pass(pass_name: str, index: int, source: Any, operand: Any, of_result: Any) -> tuple[str, Any, Any]:
    """The name, source and operand of the pass that gives the gradient of a source (index 0) or an operand (1)."""
    known = dict(zip(_TENSORS[pass_name], (source, operand, of_result), strict=True))
    name = next(name for name, tensors in _TENSORS.items() if tensors[2] == _TENSORS[pass_name][index])
    return name, known[_TENSORS[name][0]], known[_TENSORS[name][1]]
