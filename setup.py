"""Builds the native libraries through src/Makefile, and ties the extra `tensorflow` to their version of it."""

import os
import re
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "src"))
from build_backend import TENSORFLOW, WANTS_TENSORFLOW

# blocksparse/keras/_private.py uses private modules, which any minor release may change. With wrapt, a bare
# `import blocksparse` is enough for Keras to open our layers.
KERAS = ["keras>=3.12,<3.17", "wrapt"]
BUILDS_TENSORFLOW = WANTS_TENSORFLOW and find_spec("tensorflow") is not None


class BuildNative(build_ext):
    def run(self) -> None:
        in_checkout = self.inplace or self.editable_mode
        out = Path("." if in_checkout else self.build_lib, "blocksparse", "_native")
        settings = [
            f"PYTHON={sys.executable}",
            f"BUILD={os.path.relpath(self.build_temp)}",
            f"OUT={os.path.relpath(out)}",
        ]
        targets = ["core", *["tensorflow"] * BUILDS_TENSORFLOW, *["jax"] * bool(find_spec("jaxlib"))]
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        subprocess.run(["make", jobs, "-f", "src/Makefile", *targets, *settings], check=True)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


def builds_cuda_code() -> bool:
    command = ["make", "-f", "src/Makefile", "print-device-code", f"PYTHON={sys.executable}"]
    try:
        return bool(re.search(r"^device code: sm_", subprocess.check_output(command, text=True), re.MULTILINE))
    except FileNotFoundError:
        sys.exit("blocksparse is built with make: install it first")


def tensorflow_requirement() -> str:
    """TensorFlow's C++ interface changes with each minor version. Its extra brings cuDNN, in the build that it uses."""
    for name in ("tensorflow", "tensorflow-cpu"):
        if installed := next(iter(metadata.distributions(name=name)), None):
            major, minor = installed.version.split(".")[:2]
            extra = "[and-cuda]" if name == "tensorflow" and builds_cuda_code() else ""
            return f"{name}{extra}=={major}.{minor}.*"
    return TENSORFLOW  # for the source distribution, and a build without the ops


def packages(folder: str, name: str) -> list[str]:
    paths = (file.parent.relative_to(folder) for file in Path(folder).rglob("__init__.py"))
    return [".".join([name, *path.parts]) for path in paths]


setup(
    # In a checkout blocksparse/lut is a link to lut, but in a zip file it may have become a line of text.
    packages=sorted({*packages("blocksparse", "blocksparse"), *packages("lut", "blocksparse.lut")}),
    package_dir={"blocksparse.lut": "lut"},
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative},
    install_requires=["numpy>=2", "ml_dtypes", "rich"],
    extras_require={
        "tensorflow": [tensorflow_requirement(), *KERAS],
        "keras": KERAS,
        "torch": ["torch>=2.11"],
        "jax": ["jax>=0.10", "wrapt"],
        "onnx": ["onnx>=1.17", "onnx-ir", "onnxscript", "onnxruntime>=1.18", "pillow", "scipy"],
        "plot": ["matplotlib"],
        "pycuda": ["pycuda>=2024.1"],
    },
)
