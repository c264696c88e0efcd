"""The `algorithm` argument, which every front end takes."""

from typing import Any

ALGORITHMS = ("auto", "direct")  # in the order of bs_algorithm


def read_algorithm(algorithm: Any) -> str:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise ValueError(f'algorithm must be "auto" or "direct", got {algorithm!r}')
    return algorithm
