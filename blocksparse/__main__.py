"""Prints what this installation has, and checks each available back end against the NumPy reference."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata

from . import _self_check, core

# The reference is exact for the check's data, and so is float32. The margin is for cuDNN's transforms.
_TOLERANCE = 1e-4


def _version(*distributions: str) -> str:
    found = [f"{own.version} ({name})" for name in distributions for own in metadata.distributions(name=name)]
    return ", ".join(dict.fromkeys(found)) or "not installed as a package"


def _cuda() -> str:
    if not (architectures := core.cuda_architectures()):
        return "not in this build"
    count, problem = core.cuda_status()
    return f"built for {' '.join(architectures)}; {problem or f'{count} GPU(s)'}"


def _cudnn() -> str:
    try:
        version = core.cudnn_version()
    except core.UnavailableError as problem:
        return f"unavailable: {problem}"
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _facts() -> Iterator[tuple[str, str]]:
    yield "blocksparse", f"{_version('blocksparse')}, in {os.path.dirname(__file__)}"
    yield "Python", platform.python_version()
    yield "NumPy", _version("numpy")
    yield "TensorFlow", _version("tensorflow", "tensorflow-cpu")
    yield "PyTorch", _version("torch")
    yield "JAX", _version("jax")
    yield "Keras", _version("keras")
    yield "Instruction set", f"{core.current_isa()}, of {' '.join(core.available_isas())}"
    yield "CUDA", _cuda()
    yield "cuDNN", _cudnn()


def _passes(name: str, back_end: Callable[[], list[_self_check.Array]]) -> bool:
    try:
        error = _self_check.relative_error(back_end())
    except Exception as problem:  # one broken back end must not hide the others
        print(f"{name:<24}FAILED: {problem}", flush=True)
        return False
    passed = error <= _TOLERANCE
    print(f"{name:<24}{'ok' if passed else f'FAILED: off by {error:.1e} of the largest value'}", flush=True)
    return passed


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        for name, fact in _facts():
            print(f"{name:<24}{fact}", flush=True)
        print()
        results = [_passes(name, back_end) for name, back_end in _self_check.back_ends()]
    except (ImportError, ValueError, core.UnavailableError) as problem:
        print(f"FAILED: {problem}")
        return 1
    return 0 if all(results) else 1


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m blocksparse", description=__doc__).parse_args()
    sys.exit(main())
