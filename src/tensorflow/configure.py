"""Writes the installed TensorFlow's version and compiler flags into a folder: python configure.py FOLDER

The files are rewritten only when that TensorFlow or this script changes, which is how make knows to rebuild. Telling
that neither has needs no import, which would cost every run of make several seconds.
"""

import importlib.util
import os
import shlex
import sys
import zlib
from pathlib import Path


def installation() -> str:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        sys.exit(f"building the op needs TensorFlow: {shlex.quote(sys.executable)} -m pip install tensorflow")
    return f"{spec.origin} {Path(spec.origin).stat().st_mtime_ns} {zlib.crc32(Path(__file__).read_bytes())}\n"


def configure(folder: Path) -> None:
    stamp, current = folder / "installation", installation()
    if stamp.exists() and stamp.read_text() == current:
        return

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    # As system headers, TensorFlow's are spared our warnings. NDEBUG must match the wheel's own build.
    flags = [f"-isystem{flag[2:]}" if flag.startswith("-I") else flag for flag in tf.sysconfig.get_compile_flags()]
    # XLA's kernels need two more folders of headers, and a library that sysconfig does not list.
    external = Path(tf.sysconfig.get_include(), "external")
    flags += [f"-isystem{external / name}" for name in ("highwayhash", "farmhash_archive/src")]
    libraries = [*tf.sysconfig.get_link_flags(), "-l:libtensorflow_cc.so.2"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "compile.flags").write_text(shlex.join([*flags, "-DNDEBUG"]))
    (folder / "link.flags").write_text(shlex.join(libraries))
    (folder / "version").write_text(f"{tf.__version__}\n")
    stamp.write_text(current)


if __name__ == "__main__":
    configure(Path(sys.argv[1]))
