"""The shell commands that error messages offer, for the way in which this copy was installed."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def rebuild_command() -> str:
    if (_ROOT / "src" / "Makefile").exists():
        return shlex.join(["make", "-C", str(_ROOT), "-f", "src/Makefile", f"PYTHON={sys.executable}"])
    # An isolated build would take the newest TensorFlow, and pip's cache would hand back the wheel that is here.
    options = "--force-reinstall", "--no-deps", "--no-cache-dir", "--no-build-isolation"
    source = _source()
    command = f"{_pip_install('setuptools>=77')} && {_pip_install(*options, source or '.')}"
    return command if source else f"{command}  # in blocksparse's source folder"


def tensorflow_command(minor_version: str) -> str:
    """Keeps the flavour, since the two would overwrite each other's files."""
    name = "tensorflow-cpu" if list(metadata.distributions(name="tensorflow-cpu")) else "tensorflow"
    return _pip_install(f"{name}=={minor_version}.*")


def _source() -> str | None:
    """What pip built this copy from. A wheel cannot be rebuilt."""
    installed = next(iter(metadata.distributions(name="blocksparse", path=[str(_ROOT)])), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    url: str | None = origin.get("url")
    if url is None or url.endswith(".whl"):
        return None
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def _pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
