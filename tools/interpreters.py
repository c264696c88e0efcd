"""Prints the path of a Python, such as python3.12, even where pyenv has it but has not selected it."""

import os
import re
import subprocess
import sys
from contextlib import suppress


def find_interpreter(name: str) -> tuple[str, str]:
    """Its path, and its version as in "3.12"."""
    script = "import sys; print(sys.executable); print(*sys.version_info[:2], sep='.')"
    # pyenv's shim runs only the selected versions, and takes "3.12" for the newest of those that it has.
    selection = {"PYENV_VERSION": found[1]} if (found := re.fullmatch(r"python(\d+\.\d+)", name)) else {}
    for environment in (os.environ, os.environ | selection):
        with suppress(OSError, subprocess.CalledProcessError):
            run = subprocess.run([name, "-c", script], env=environment, capture_output=True, text=True, check=True)
            path, version = run.stdout.splitlines()
            return path, version
    sys.exit(f"cannot run {name}; set GPU_PYTHON to an interpreter of the version that the GPU's machine has")


if __name__ == "__main__":
    print(find_interpreter(sys.argv[1])[0])
