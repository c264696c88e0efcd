"""Lets Keras open our layers after a bare `import blocksparse`, which imports neither Keras nor TensorFlow."""

import importlib
from contextlib import suppress
from typing import Any

_LAYERS = ("BlocksparseConv", "BlocksparseConvTranspose", "Converted")


class _StandIn:
    """Imports a layer when a file first needs it. The layer then registers itself in this one's place."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return getattr(importlib.import_module("blocksparse.keras"), cls.__name__).from_config(config)


def _register_stand_ins(keras: Any) -> None:
    for name in _LAYERS:
        keras.saving.get_custom_objects().setdefault(f"blocksparse>{name}", type(name, (_StandIn,), {}))


def register_once_keras_is_imported() -> None:
    with suppress(ImportError):  # wrapt comes with TensorFlow, and the planner needs neither
        import wrapt

        wrapt.register_post_import_hook(_register_stand_ins, "keras")
