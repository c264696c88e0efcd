"""The last resort where a framework keeps no list of its objects. A search visits the whole heap, so it is rare."""

import gc
from typing import Any


def live_objects(*kinds: type) -> list[Any]:
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if not set(kinds).isdisjoint(kind.__mro__)}
    return [own for own in objects if type(own) in wanted]  # isinstance would wake lazy modules and proxies
