"""Builds the native libraries through src/Makefile, and ties the wheel to the TensorFlow that they were built for."""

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


class BuildNative(build_ext):
    def run(self) -> None:
        in_checkout = self.inplace or self.editable_mode
        out = Path("." if in_checkout else self.build_lib, "blocksparse", "_native")
        settings = [
            f"PYTHON={sys.executable}",
            f"BUILD={os.path.relpath(self.build_temp)}",
            f"OUT={os.path.relpath(out)}",
        ]
        if WANTS_TENSORFLOW and not find_spec("tensorflow"):
            sys.exit(
                "blocksparse is built against TensorFlow: install it first, or leave out --no-build-isolation, or set "
                "BLOCKSPARSE_TENSORFLOW=0 to do without"
            )
        targets = ["core", *["tensorflow"] * WANTS_TENSORFLOW, *["jax"] * bool(find_spec("jaxlib"))]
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
    return TENSORFLOW  # for the source distribution, which builds nothing


def packages(folder: str, name: str) -> list[str]:
    paths = (file.parent.relative_to(folder) for file in Path(folder).rglob("__init__.py"))
    return [".".join([name, *path.parts]) for path in paths]


setup(
    # In a checkout blocksparse/lut is a link to lut, but in a zip file it may have become a line of text.
    packages=sorted({*packages("blocksparse", "blocksparse"), *packages("lut", "blocksparse.lut")}),
    package_dir={"blocksparse.lut": "lut"},
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative},
    install_requires=[
        "numpy>=2",
        "keras>=3.12",
        "matplotlib",
        "rich",
        "wrapt",
        *([tensorflow_requirement()] if WANTS_TENSORFLOW else []),
    ],
)
