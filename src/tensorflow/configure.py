"""Writes the installed TensorFlow's version and compiler flags into a folder: python configure.py FOLDER

The files are rewritten only when that TensorFlow changes, which is how make knows to rebuild. Telling that it has not
changed needs no import, which would cost every run of make several seconds.
"""

import importlib.util
import os
import shlex
import sys
from pathlib import Path


def installation() -> str:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        sys.exit(f"building the op needs TensorFlow: {shlex.quote(sys.executable)} -m pip install tensorflow")
    return f"{spec.origin} {Path(spec.origin).stat().st_mtime_ns}\n"


def configure(folder: Path) -> None:
    stamp, current = folder / "installation", installation()
    if stamp.exists() and stamp.read_text() == current:
        return

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    # As system headers, TensorFlow's are spared our warnings. NDEBUG must match the wheel's own build.
    flags = [f"-isystem{flag[2:]}" if flag.startswith("-I") else flag for flag in tf.sysconfig.get_compile_flags()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "compile.flags").write_text(shlex.join([*flags, "-DNDEBUG"]))
    (folder / "link.flags").write_text(shlex.join(tf.sysconfig.get_link_flags()))
    (folder / "version").write_text(f"{tf.__version__}\n")
    stamp.write_text(current)


if __name__ == "__main__":
    configure(Path(sys.argv[1]))
