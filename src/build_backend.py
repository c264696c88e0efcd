"""setuptools, but an isolated build also fetches the frameworks whose headers it needs.

A build cannot see which extras were asked for, so it compiles the glue for all of them. The frameworks go into pip's
temporary environment, not the user's. BLOCKSPARSE_TENSORFLOW=0 spares the download and the time for TensorFlow's ops.
"""

import os
from typing import Any

WANTS_TENSORFLOW = os.environ.get("BLOCKSPARSE_TENSORFLOW") != "0"
TENSORFLOW = "tensorflow>=2.21,<2.23"
# The oldest that we support: JAX takes handlers that were built with older headers than its own, but not with newer.
_JAXLIB = "jaxlib==0.10.*"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [_JAXLIB, *[TENSORFLOW] * WANTS_TENSORFLOW]


get_requires_for_build_editable = get_requires_for_build_wheel


def __getattr__(hook: str) -> Any:
    if hook.startswith("__"):  # Python's own questions to a module
        raise AttributeError(hook)
    from setuptools import build_meta

    return getattr(build_meta, hook)
