"""Z-order (Morton order): a walk over a grid that finishes each small square before it leaves it."""

import numpy as np

from .integers import Ints


def z_order(*coordinates: Ints) -> Ints:
    """The indices that sort points along the Z curve. The last coordinate moves fastest; ties keep their order.

    >>> y, x = np.divmod(np.arange(8), 4)
    >>> z_order(y, x).tolist()
    [0, 1, 4, 5, 2, 3, 6, 7]
    """
    widths = [int(axis.max(initial=0)).bit_length() for axis in coordinates]
    if sum(widths) > 63:
        raise ValueError(f"coordinates of {widths} bits do not fit one 63-bit code")
    code = np.zeros(len(coordinates[0]), np.int64)
    for bit in reversed(range(max(widths))):
        for axis, width in zip(coordinates, widths, strict=True):
            if bit < width:
                code = code << 1 | axis >> bit & 1
    return np.argsort(code, kind="stable")
