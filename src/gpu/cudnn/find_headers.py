"""Prints the folder that holds cuDNN's headers, or nothing: python find_headers.py [FOLDER to try last...]

TensorFlow's wheel carries them, so a build downloads nothing for cuDNN.
"""

import sys
from pathlib import Path

_IN_PACKAGES = ("tensorflow/include/third_party/gpus/cudnn/include", "nvidia/cudnn/include")


def _is_new_enough(header: Path) -> bool:
    """Plans for a described device came with cuDNN 9.8."""
    return header.is_file() and b"CUDNN_ATTR_ENGINEHEUR_DEVICEPROP" in header.read_bytes()


if __name__ == "__main__":
    folders = [Path(root, inner) for inner in _IN_PACKAGES for root in sys.path] + list(map(Path, sys.argv[1:]))
    print(next((folder for folder in folders if _is_new_enough(folder / "cudnn_graph.h")), ""))
