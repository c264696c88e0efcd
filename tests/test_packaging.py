"""What an install requires."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# setuptools belongs to the build's environment, which the tests do not have.
PRINT_REQUIREMENTS = """
import runpy, sys, types
def setup(install_requires, **_):
    print(*install_requires)
stand_in = types.SimpleNamespace(Distribution=object, build_ext=object, setup=setup)
sys.modules.update(dict.fromkeys(["setuptools", "setuptools.command", "setuptools.command.build_ext"], stand_in))
runpy.run_path("setup.py")
"""


@pytest.mark.skipif(not list(metadata.distributions(name="tensorflow")), reason="tensorflow-cpu has no such extra")
@pytest.mark.parametrize(
    ("release", "requirement"), [(13, "tensorflow[and-cuda]=="), (11, "tensorflow=="), (None, "tensorflow==")]
)
def test_only_a_build_with_cuda_code_requires_cudnn(tmp_path, release, requirement):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\ncase $1 in --version) echo release {release}.0;; --list-gpu-code) echo sm_90;; esac\n")
    nvcc.chmod(0o755)
    variables = {"NVCC": str(nvcc) if release else "", "CUDA_ARCHS": "90", "MAKEFLAGS": ""}
    command = [sys.executable, "-c", PRINT_REQUIREMENTS]
    assert requirement in subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)
