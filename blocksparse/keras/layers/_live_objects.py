"""The last resort where a framework keeps no list of its objects. A search visits the whole heap, so it is rare."""

import gc
from typing import Any


def live_objects(*kinds: type) -> list[Any]:
    classes = list(kinds)
    for kind in classes:
        classes += kind.__subclasses__()
    return [own for own in gc.get_referrers(*classes) if type(own) in classes]  # each object refers to its class
