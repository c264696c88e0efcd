"""Recognises the kernels' activations, as one node or in the pieces that exporters write.

SiLU, GELU and hard swish are each `x * gate(x)`, with constants that exporters multiply in at any point and in any
order. So the pieces are reduced to one normal form, and that is compared.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from ._values import attribute, constant, is_constant, operand, operator, scalar

_MOST_DEPTH = 7
_TOLERANCE = 1e-6  # constants are rounded to float32


class Found(NamedTuple):
    function: str
    source: ir.Value
    pieces: tuple[ir.Node, ...]  # each after those that it reads
    slope: float = 0.0


class _Form(NamedTuple):
    """`gain * gate(scale * x + offset) + shift`, and that times x if `is_product`. With no gate, `gain * x + shift`."""

    gain: float = 1.0
    shift: float = 0.0
    gate: str = ""  # "Sigmoid", "Erf", or "Clip" to between 0 and 1
    scale: float = 1.0
    offset: float = 0.0
    is_product: bool = False

    def times(self, factor: float) -> "_Form":
        return self._replace(gain=self.gain * factor, shift=self.shift * factor)

    def plus(self, term: float) -> "_Form | None":
        return None if self.is_product else self._replace(shift=self.shift + term)

    def is_close_to(self, other: "_Form") -> bool:
        numbers = [(own.gain, own.shift, own.scale, own.offset) for own in (self, other)]
        is_alike = (self.gate, self.is_product) == (other.gate, other.is_product)
        return is_alike and all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(*numbers, strict=True))


_FORMS = {
    "silu": _Form(gate="Sigmoid", is_product=True),
    "gelu": _Form(0.5, 0.5, "Erf", math.sqrt(0.5), is_product=True),
    "hard_silu": _Form(gate="Clip", scale=1 / 6, offset=0.5, is_product=True),
    "relu6": _Form(6.0, gate="Clip", scale=1 / 6),
}
_PIECES = ("Add", "Sub", "Mul", "Div", "Neg", "Sigmoid", "Erf", "Clip", "HardSigmoid")


def activation_ending_at(node: ir.Node) -> Found | None:
    """Nothing else reads the results of its other pieces."""
    kind, source = operator(node), operand(node, 0)
    if kind in ("Mul", "Div"):
        return _in_pieces(node)
    if source is None:
        return None
    if kind == "LeakyRelu":
        return Found("leaky_relu", source, (node,), attribute(node, "alpha", 0.01))
    if kind == "PRelu" and (slope := _number(operand(node, 1))) is not None:
        return Found("leaky_relu", source, (node,), slope)
    bounds = _bounds(node) if kind == "Clip" else None
    functions = {
        "relu": kind == "Relu" or bounds == (0, math.inf),
        "relu6": bounds == (0, 6),
        "hard_silu": kind == "HardSwish",
        "silu": kind == "Swish" and attribute(node, "alpha", 1.0) == 1,
        "gelu": kind == "Gelu" and attribute(node, "approximate", "none") == "none",
    }
    return next((Found(function, source, (node,)) for function, holds in functions.items() if holds), None)


def _in_pieces(end: ir.Node) -> Found | None:
    """Tries each value on the way back as the source, the nearest first."""
    sources = list(end.outputs)
    for _ in range(_MOST_DEPTH):
        writers = (node for value in sources if operator(node := value.producer()) in _PIECES)
        sources = list(dict.fromkeys(own for node in writers for own in node.inputs if own and not is_constant(own)))
        for source in sources:
            pieces: dict[ir.Node, None] = {}
            form = _form(end.outputs[0], source, pieces, _MOST_DEPTH)
            function = next((name for name, own in _FORMS.items() if form and form.is_close_to(own)), None)
            inner = [node.outputs[0] for node in pieces if node is not end]
            if function and all(not own.is_graph_output() and pieces.keys() >= {*own.consumers()} for own in inner):
                return Found(function, source, tuple(pieces))
    return None


def _form(value: ir.Value | None, source: ir.Value, pieces: dict[ir.Node, None], depth: int) -> _Form | None:
    """A value as a function of the source. Adds the nodes between them to `pieces`."""
    if value is source:
        return _Form()
    if value is None or not depth or operator(node := value.producer()) not in _PIECES:
        return None
    terms: list[_Form | float] = []
    for own in node.inputs[: 1 if node.op_type == "Clip" else 2]:
        term = _number(own) if is_constant(own) else _form(own, source, pieces, depth - 1)
        if term is None:
            return None
        terms.append(term)
    pieces[node] = None
    if node.op_type in ("Add", "Mul"):
        terms.sort(key=lambda term: (isinstance(term, float), isinstance(term, _Form) and bool(term.gate)))
    match node.op_type, *terms:
        case "Add", _Form() as form, float(term):
            return form.plus(term)
        case "Sub", _Form() as form, float(term):
            return form.plus(-term)
        case "Sub", float(term), _Form() as form:
            return form.times(-1).plus(term)
        case "Neg", _Form() as form:
            return form.times(-1)
        case "Mul", _Form() as form, float(factor):
            return form.times(factor)
        case "Div", _Form() as form, float(divisor) if divisor:
            return form.times(1 / divisor)
        case "Mul", _Form(gain, 0, ""), _Form(is_product=False) as form if form.gate:
            return form.times(gain)._replace(is_product=True)
        case "Sigmoid", _Form(gain, shift, ""):
            return _Form(1.0, 0.0, "Sigmoid", gain, shift)
        case "Erf", _Form(gain, shift, ""):
            sign = math.copysign(1, gain)  # it is an odd function
            return _Form(sign, 0.0, "Erf", sign * gain, sign * shift)
        case "HardSigmoid", _Form(gain, shift, ""):
            alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
            return _Form(1.0, 0.0, "Clip", alpha * gain, alpha * shift + beta)
        case "Clip", _Form(gain, shift, "") if (bounds := _bounds(node)) and 0 < bounds[1] - bounds[0] < math.inf:
            low, width = bounds[0], bounds[1] - bounds[0]
            return _Form(width, low, "Clip", gain / width, (shift - low) / width)
    return None


def _number(value: ir.Value | None) -> float | None:
    """Of a constant that cannot raise the rank of an image."""
    array = constant(value)
    return scalar(value) if array is not None and array.ndim <= 1 else None


def _bounds(clip: ir.Node) -> tuple[float, float] | None:
    low, high = (
        default if operand(clip, place) is None else scalar(operand(clip, place))
        for place, default in ((1, -math.inf), (2, math.inf))
    )
    return None if low is None or high is None else (low, high)
