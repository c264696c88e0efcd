import pytest

from blocksparse.lut import Window


@pytest.mark.parametrize(
    ("window", "size", "output_size", "pad_before"),
    [
        (Window(3, 2, padding="same"), 2, 1, 0),
        (Window(3, 2, padding="half"), 2, 1, 1),
        (Window(4, padding="SAME"), 8, 8, 1),
        (Window(4, padding="half"), 8, 9, 2),
        (Window(1, 2, padding="same"), 4, 2, 0),
        (Window(3, 2, 2), 8, 2, 0),
        (Window(3, 1, 4, "causal"), 5, 5, 8),
        (Window(1, padding=[(-5, 1)]), 6, 2, -5),
        (Window(3, padding=[2]), 4, 6, 2),
    ],
)
def test_padding_rules(window, size, output_size, pad_before):
    axis = window.on(size).axes[2]
    assert (axis.output_size, axis.pad_before) == (output_size, pad_before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window((3, 3)).on((2, 2)), r"spans \(3, 3\), which must fit in the image of size \(2, 2\)"),
        (lambda: Window((17, 13), (25, 24), padding=(-4, -4)).on((16, 7)), "must fit"),
        (lambda: Window(3, strides=0), "strides must be an integer from 1 to 2147483647, got 0"),
        (lambda: Window(3, strides=2**62), "strides"),
        (lambda: Window(3, dilations=2**31 - 1), "dilations"),
        (lambda: Window(3, padding=2**40), "padding must be an integer"),
        (lambda: Window((3, 3), padding=2**29).on((4, 4)), "padding .* gives an output"),
        (lambda: Window(3).on(2.5), "image_size must be an integer .* got 2.5"),
        (lambda: Window((3, 3)).on((5,)), "image_size must hold 2 numbers"),
        (lambda: Window((1, 1)).on((2**20, 2**20)), "positions, and the limit is"),
        (lambda: Window((3,) * 4), "1 to 3 numbers"),
        (lambda: Window((2**12,) * 3), "taps, and the limit is"),
        (lambda: Window(3, padding="full"), "'full'"),
        (lambda: Window((3, 3), padding=[(1, 1)]), "one entry for each of 2 axes"),
    ],
)
def test_bad_geometry_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("padding", "output_size", "sides"),
    [
        ((1, 1), None, (1, 1)),
        ((1, 0), None, (1, 0)),
        ((1, 1), 6, (1, 4)),
        ((1, 1), 3, (1, -1)),
    ],
)
def test_a_geometry_keeps_the_padding_that_gives_its_size(padding, output_size, sides):
    geometry = Window(3, 2, padding=[padding]).on(8, output_size)
    assert geometry.padding == ((0, 0), (0, 0), sides)
    assert Window(3, 2, padding=[sides]).on(8) == geometry
