"""Builds the native libraries through src/Makefile, and ties the wheel to the TensorFlow that they were built for."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext


class BuildNative(build_ext):
    def run(self) -> None:
        in_checkout = self.inplace or self.editable_mode
        out = Path("." if in_checkout else self.build_lib, "blocksparse", "_native")
        settings = [
            f"PYTHON={sys.executable}",
            f"BUILD={os.path.relpath(self.build_temp)}",
            f"OUT={os.path.relpath(out)}",
        ]
        subprocess.run(["make", f"-j{os.cpu_count()}", "-f", "src/Makefile", *settings], check=True)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


def tensorflow_requirement() -> str:
    """TensorFlow's C++ interface changes with each minor version."""
    for name in ("tensorflow", "tensorflow-cpu"):
        if installed := next(iter(metadata.distributions(name=name)), None):
            major, minor = installed.version.split(".")[:2]
            return f"{name}=={major}.{minor}.*"
    sys.exit("blocksparse is built against TensorFlow: install it first, or leave out --no-build-isolation")


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative},
    install_requires=["numpy>=2", "keras>=3.12", tensorflow_requirement()],
)
