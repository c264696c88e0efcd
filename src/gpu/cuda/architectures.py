"""Prints the GPU architectures to build for, oldest first: python architectures.py CUDA_ARCHS SUPPORTED

Both are lists such as "80 90". SUPPORTED is what nvcc can build. docs/guides/install.md describes CUDA_ARCHS.
"""

import re
import subprocess
import sys

_ALL = (75, 80, 86, 89, 90, 100, 110, 120)
# The oldest that has the tensor-core kernels. Its PTX runs on every later GPU.
_WITHOUT_A_GPU = 80


def _gpus_here() -> list[int]:
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", listing, re.MULTILINE)]


def _for_this_machine(supported: set[int]) -> set[int]:
    """A GPU that is newer than nvcc gets the newest architecture before it, and compiles that one's PTX."""
    usable = [[arch for arch in supported if _ALL[0] <= arch <= gpu] for gpu in _gpus_here()]
    return {max(candidates) for candidates in usable if candidates} or {_WITHOUT_A_GPU}


def choose(setting: str, supported: set[int]) -> list[int]:
    words = setting.split()
    if not words:
        return sorted(_for_this_machine(supported) & supported)
    if words == ["all"]:
        return sorted(supported.intersection(_ALL))
    known = {str(arch) for arch in supported}
    if unknown := [word for word in words if word not in known]:
        print(
            f"blocksparse: leaving out {' '.join(unknown)} of CUDA_ARCHS, which takes `all` or some of what this nvcc "
            f"supports: {' '.join(map(str, sorted(supported)))}",
            file=sys.stderr,
        )
    return sorted(map(int, known.intersection(words)))


if __name__ == "__main__":
    print(*choose(sys.argv[1], {int(number) for number in re.findall(r"\d+", sys.argv[2])}))
