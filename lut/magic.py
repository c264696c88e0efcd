"""Division by a constant as a multiplication and a shift."""

from typing import NamedTuple

from .integers import integer

DIVIDEND_BITS = 31


class Magic(NamedTuple):
    """`n * multiplier >> shift == n // divisor` for every n from 0 to 2^31 - 1. The multiplier has 32 bits."""

    divisor: int
    multiplier: int
    shift: int


def magic(divisor: int) -> Magic:
    """The constants for a divisor from 1 to 2^31 - 1.

    Rounding 2^shift / divisor up adds less than divisor to multiplier * divisor. So n * multiplier / 2^shift
    exceeds n / divisor by less than 2^31 / 2^shift <= 1 / divisor, which cannot reach the next whole number.

    >>> by_nine = magic(9)
    >>> 1000 * by_nine.multiplier >> by_nine.shift
    111
    """
    divisor = integer("divisor", divisor)
    shift = DIVIDEND_BITS + (divisor - 1).bit_length()
    return Magic(divisor, -(-(1 << shift) // divisor), shift)
