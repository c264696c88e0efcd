"""Fetches and builds, into build/staged, what the GPU check would need a network for. Needs nvcc but no GPU."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from ..interpreters import find_interpreter
from . import ROOT, STAGED, STAGED_CUDNN_HEADERS, STAGED_RESNET50, staged_packages

_PYCUDA = "pycuda==2026.1"
_KERAS = "keras<3.17 absl-py h5py namex optree rich markdown-it-py mdurl"
_CUDNN = "nvidia-cudnn-cu12==9.*"
_IN_TENSORFLOW = "tensorflow/include/third_party/gpus/cudnn/include"


def stage_pycuda(python: str, version: str) -> None:
    """PyCUDA is published as source alone, so it is built for the Python that will run it."""
    toolkit = _toolkit()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        _run(python, "-m", "venv", work / "venv")
        pip = (work / "venv" / "bin" / "python", "-m", "pip", "--quiet", "--disable-pip-version-check")
        _run(*pip, "download", "--no-deps", "--no-binary", "pycuda", "--dest", work, _PYCUDA)
        with tarfile.open(next(work.glob("pycuda-*.tar.gz"))) as archive:
            archive.extractall(work / "source", filter="data")
        source = next((work / "source").iterdir())

        # The link needs no more of the driver than its name, and the runner needs no cuRAND.
        compiler = os.environ.get("CXX", "g++").split()
        _run(*compiler, "-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", work / "libcuda.so")
        settings = {
            "CUDA_ROOT": str(toolkit),
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIB_DIR": [name],
            "LDFLAGS": ["-s", f"-L{name}", "-Wl,--no-as-needed", "-lcuda"],
        }
        (source / "siteconf.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        print(f"Building {_PYCUDA} for Python {version}, which takes a few minutes", flush=True)
        _run(*pip, "wheel", "--wheel-dir", work / "wheels", source)

        packages = staged_packages(version)
        shutil.rmtree(packages, ignore_errors=True)
        wheels = sorted((work / "wheels").iterdir())
        _run(*pip, "install", "--no-index", "--no-deps", "--no-compile", "--target", packages, *wheels)
        shutil.copy(next((work / "wheels").glob("pycuda-*.whl")), STAGED)


def stage_cudnn_headers(python: str, version: str) -> None:
    """From where a build here would take them, or else from NVIDIA's wheel. The library is the GPU machine's own."""
    with tempfile.TemporaryDirectory() as name:
        if not (found := _cudnn_headers(sys.executable, *ROOT.glob(f".venv/lib/*/site-packages/{_IN_TENSORFLOW}"))):
            _run(python, "-m", "venv", name)
            _run(f"{name}/bin/python", "-m", "pip", "install", "--quiet", "--no-deps", _CUDNN)
            found = _cudnn_headers(f"{name}/bin/python") or sys.exit(f"{_CUDNN} has no headers")
        shutil.rmtree(STAGED_CUDNN_HEADERS, ignore_errors=True)
        shutil.copytree(found, STAGED_CUDNN_HEADERS, ignore=shutil.ignore_patterns("__*"))


def stage_keras(python: str, version: str) -> None:
    """With what it imports, but for NumPy and `ml_dtypes`, which must stay the machine's own."""
    options = "--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", staged_packages(version)
    with tempfile.TemporaryDirectory() as name:
        _run(python, "-m", "venv", name)
        _run(f"{name}/bin/python", "-m", "pip", "install", *options, *_KERAS.split())


def stage_resnet50(python: str, version: str) -> None:
    if subprocess.run([sys.executable, "-m", "benchmarks.gpu.resnet50.weights", STAGED_RESNET50], cwd=ROOT).returncode:
        STAGED_RESNET50.unlink(missing_ok=True)
        print("The pretrained ResNet-50 could not be had, so the check will use random weights", flush=True)


STAGES = [stage_cudnn_headers, stage_pycuda, stage_keras, stage_resnet50]  # PyCUDA's empties the folder of packages


def _cudnn_headers(python: str, *folders: Path) -> str:
    return subprocess.check_output(
        [python, ROOT / "src" / "gpu" / "cudnn" / "find_headers.py", *folders], text=True
    ).strip()


def _toolkit() -> Path:
    """nvcc knows where its toolkit is, even behind a wrapper script."""
    nvcc = shutil.which(os.environ.get("NVCC", "nvcc")) or sys.exit("staging needs nvcc on PATH, for CUDA's headers")
    steps = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    tops = re.findall(r"^#\$ TOP=(.*)$", steps, re.MULTILINE) or sys.exit(f"{nvcc} does not name its toolkit:\n{steps}")
    return Path(tops[-1]).resolve()


def _run(*command: str | Path) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(f"staging failed with status {status} in: {' '.join(map(str, command))}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.stage", description=__doc__)
    parser.add_argument("--python", default="python3.12", help="an interpreter of the GPU machine's version")
    python, version = find_interpreter(parser.parse_args().python)
    for stage in STAGES:
        stage(python, version)
    size = sum(path.stat().st_size for path in STAGED.rglob("*") if path.is_file())
    print(f"Staged {size / 2**20:.1f} MiB. Take {STAGED} along with the checkout.")


if __name__ == "__main__":
    main()
