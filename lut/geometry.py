"""Where a filter's taps land: strides, dilation and padding, in 1 to 3 dimensions."""

import math
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .integers import integer, integers, is_sequence
from .limits import MAX_IMAGE_POSITIONS, MAX_INDEX, MAX_TAPS

Padding = Literal["same"] | tuple[tuple[int, int], ...]


class Axis(NamedTuple):
    """Output `i` reads input `i * stride + tap * dilation - pad_before`, or zero outside the image."""

    input_size: int = 1
    output_size: int = 1
    filter_size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0

    @property
    def overhang(self) -> int:
        """How far the last output's last tap lies behind the last input."""
        last_tap = (self.output_size - 1) * self.stride + (self.filter_size - 1) * self.dilation - self.pad_before
        return last_tap + 1 - self.input_size


@dataclass(frozen=True)
class Geometry:
    """A window on an image of known size, made by `Window.on`. `axes` is filled on the left to three."""

    axes: tuple[Axis, ...]
    rank: int
    # The window's padding behind each of the three axes. It changes no result, but tells a centred layer with a stride
    # from a causal one.
    given_padding_after: tuple[int, ...] = field(default=(0, 0, 0), compare=False, repr=False)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """(before, after) for each of the three axes: the nearest to the window's that gives the output's size."""
        return tuple(
            (axis.pad_before, min(max(given, axis.overhang), axis.overhang + axis.stride - 1))
            for axis, given in zip(self.axes, self.given_padding_after, strict=True)
        )

    @property
    def filter_size(self) -> tuple[int, ...]:
        return tuple(axis.filter_size for axis in self.axes[-self.rank :])

    @property
    def input_size(self) -> tuple[int, ...]:
        return tuple(axis.input_size for axis in self.axes[-self.rank :])

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(axis.output_size for axis in self.axes[-self.rank :])

    @property
    def taps(self) -> int:
        return math.prod(self.filter_size)


@dataclass(frozen=True, init=False)
class Window:
    """The geometry that does not depend on the image's size. `filter_size` sets the rank.

    `padding` is "valid", "same" (TensorFlow's rule), "half" (half the dilated filter on each side, rounded down),
    "causal" (all of it in front), or for each axis a number or a (before, after) pair. Negative padding crops.

    >>> Window((3, 3), strides=2, padding="same").on((28, 15)).output_size
    (14, 8)
    """

    filter_size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    def __init__(self, filter_size: Any, strides: Any = 1, dilations: Any = 1, padding: Any = "valid") -> None:
        object.__setattr__(self, "filter_size", integers("filter_size", filter_size))
        if self.taps > MAX_TAPS:
            raise ValueError(f"filter_size {self.filter_size} has {self.taps} taps, and the limit is {MAX_TAPS}")
        object.__setattr__(self, "strides", integers("strides", strides, self.rank))
        object.__setattr__(self, "dilations", integers("dilations", dilations, self.rank))
        if max(self.dilated_size) > MAX_INDEX:
            raise ValueError(
                f"dilations {self.dilations} spread filter_size {self.filter_size} over {self.dilated_size} "
                f"positions, and the limit is {MAX_INDEX}"
            )
        object.__setattr__(self, "padding", self._read_padding(padding))

    @property
    def rank(self) -> int:
        return len(self.filter_size)

    @property
    def taps(self) -> int:
        return math.prod(self.filter_size)

    @property
    def dilated_size(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.filter_size, self.dilations, strict=True))

    def on(self, image_size: Any, output_size: Any = None) -> Geometry:
        """The geometry on one image. A given `output_size` is taken as it is, in place of the padding behind."""
        image_size = _image("image_size", image_size, self.rank)
        padding = self.padding_on(image_size)
        if output_size is None:
            output_size = [
                (size + before + after - span) // stride + 1
                for size, (before, after), span, stride in zip(
                    image_size, padding, self.dilated_size, self.strides, strict=True
                )
            ]
            if min(output_size) < 1:
                raise ValueError(
                    f"the filter spans {self.dilated_size}, which must fit in the image of size {image_size} "
                    f"with padding {padding}"
                )
            if max(output_size) > MAX_INDEX or math.prod(output_size) > MAX_IMAGE_POSITIONS:
                raise ValueError(
                    f"padding {padding} gives an output of size {tuple(output_size)}, and the limits are "
                    f"{MAX_INDEX} an axis and {MAX_IMAGE_POSITIONS} positions"
                )
        output_size = _image("output_size", output_size, self.rank)
        before, after = zip(*padding, strict=True)
        axes = map(Axis, image_size, output_size, self.filter_size, self.strides, self.dilations, before)
        unused = 3 - self.rank
        return Geometry((*[Axis()] * unused, *axes), self.rank, (0,) * unused + after)

    def transposed_length(self, axis: int, length: Any) -> Any:
        """The shortest input axis with this many outputs, from a number or a tensor. The padding must be numbers."""
        sides: Any = self.padding[axis]
        return (length - 1) * self.strides[axis] + (self.dilated_size[axis] - sum(sides))

    def padding_on(self, image_size: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """(before, after) for each axis."""
        if self.padding != "same":
            return self.padding
        totals = [
            max(span - 1 - (size - 1) % stride, 0)
            for size, span, stride in zip(image_size, self.dilated_size, self.strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)

    def _read_padding(self, padding: Any) -> Padding:
        match padding.lower() if isinstance(padding, str) else None:
            case "same":
                return "same"
            case "valid":
                return ((0, 0),) * self.rank
            case "half":
                return tuple((span // 2, span // 2) for span in self.dilated_size)
            case "causal":
                return tuple((span - 1, 0) for span in self.dilated_size)
            case str():
                raise ValueError(f'padding must be "valid", "same", "half", "causal" or numbers, got {padding!r}')
        if not is_sequence(padding):
            padding = [integer("padding", padding, -MAX_INDEX)] * self.rank
        if len(padding) != self.rank:
            raise ValueError(f"padding must have one entry for each of {self.rank} axes, got {reprlib.repr(padding)}")
        pairs = [integers(f"padding[{axis}]", entry, 2, -MAX_INDEX) for axis, entry in enumerate(padding)]
        return tuple((before, after) for before, after in pairs)


def _image(name: str, size: Any, rank: int) -> tuple[int, ...]:
    sizes = integers(name, size, rank)
    if math.prod(sizes) > MAX_IMAGE_POSITIONS:
        raise ValueError(f"{name} {sizes} has {math.prod(sizes)} positions, and the limit is {MAX_IMAGE_POSITIONS}")
    return sizes
