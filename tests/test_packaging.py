"""What an install holds and requires, and which GPUs it builds for."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from blocksparse import _extras

ROOT = Path(__file__).parents[1]
WRITE_METADATA = "import sys, build_backend; build_backend.prepare_metadata_for_build_wheel(sys.argv[1])"


def sources(root, pattern):
    files = (path for path in root.rglob(pattern) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root) for path in files}


def copy_project(to):
    for folder in ("blocksparse", "lut", "src"):
        shutil.copytree(ROOT / folder, to / folder, symlinks=True, ignore=shutil.ignore_patterns("_native"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, to)


def requirements(folder, **variables):
    """From the metadata of a wheel: for each extra, and for "", all that it installs, by name."""
    copy_project(folder)
    variables = os.environ | {"NVCC": "", "MAKEFLAGS": "", "PYTHONPATH": str(folder / "src")} | variables
    subprocess.run([sys.executable, "-c", WRITE_METADATA, folder], cwd=folder, env=variables, check=True)
    wheel = metadata.Distribution.at(next(folder.glob("*.dist-info")))
    listed = list(map(Requirement, wheel.requires))
    return {
        extra: {own.name: own for own in listed if not own.marker or own.marker.evaluate({"extra": extra})}
        for extra in ["", *wheel.metadata.get_all("Provides-Extra")]
    }


@pytest.mark.parametrize("has_links", [True, False], ids=["clone", "zip file"])
def test_the_sdist_holds_every_source_and_builds_every_module(tmp_path, has_links):
    copy_project(tmp_path)
    if not has_links:
        (tmp_path / "blocksparse/lut").unlink()
        (tmp_path / "blocksparse/lut").write_text("../lut")
    options = {"env": os.environ | {"NVCC": "", "MAKEFLAGS": ""}, "check": True}
    subprocess.run([sys.executable, "setup.py", "-q", "sdist"], cwd=tmp_path, **options)
    with tarfile.open(next(tmp_path.glob("dist/*"))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert sources(unpacked / "src", "*") == sources(ROOT / "src", "*")

    subprocess.run([sys.executable, "setup.py", "-q", "build_py", "-d", "built"], cwd=unpacked, **options)
    modules = sources(ROOT / "blocksparse", "*.py") | {"lut" / path for path in sources(ROOT / "lut", "*.py")}
    assert sources(unpacked / "built/blocksparse", "*") == modules | {Path("py.typed")}


def test_only_their_own_extras_bring_the_frameworks(tmp_path):
    extras = requirements(tmp_path)
    assert set(extras[""]) == {"numpy", "ml_dtypes", "rich"}
    added = {extra: {name.removesuffix("-cpu") for name in own.keys() - extras[""]} for extra, own in extras.items()}
    assert added["tensorflow"] == {"tensorflow", "keras", "wrapt"} and added["keras"] == {"keras", "wrapt"}
    assert [added[extra] for extra in ("torch", "jax", "plot")] == [{"torch"}, {"jax", "wrapt"}, {"matplotlib"}]
    assert set(_extras._EXTRA_OF.values()) <= set(extras)
    major, minor, *_ = metadata.version("keras").split(".")
    for extra in ("tensorflow", "keras"):
        versions = extras[extra]["keras"].specifier
        assert f"{major}.{minor}.9" in versions and "3.12.0" in versions and "3.17.0" not in versions


@pytest.mark.skipif(not list(metadata.distributions(name="tensorflow")), reason="tensorflow-cpu has no such extra")
@pytest.mark.parametrize(("release", "extras"), [(13, {"and-cuda"}), (11, set()), (None, set())])
def test_only_a_build_with_cuda_code_requires_cudnn(tmp_path, release, extras):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\ncase $1 in --version) echo release {release}.0;; --list-gpu-code) echo sm_90;; esac\n")
    nvcc.chmod(0o755)
    required = requirements(tmp_path, NVCC=str(nvcc) if release else "", CUDA_ARCHS="90")["tensorflow"]["tensorflow"]
    assert required.extras == extras
    assert str(required.specifier) == f"=={metadata.version('tensorflow').rsplit('.', 1)[0]}.*"


def device_code(folder, gpus, supported="75 80 86 89 90 100 110 103 120", **variables):
    """Runs the makefile with scripts for NVIDIA's tools. Without `gpus`, nvidia-smi fails as it does with no driver."""
    listing = " ".join(f"sm_{number}" for number in supported.split())
    scripts = {
        "nvcc": f"case $1 in --version) echo release 13.0;; --list-gpu-code) printf '%s\\n' {listing};; esac",
        "nvidia-smi": f"printf '%s\\n' {gpus}" if gpus else "echo NVIDIA-SMI has failed; exit 9",
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    ours = {"PATH": f"{folder}:{os.environ['PATH']}", "NVCC": "nvcc", "CUDA_ARCHS": "", "MAKEFLAGS": ""}
    command = ["make", "-s", "-f", "src/Makefile", "print-device-code", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ours | variables, capture_output=True, text=True)
    return done.stdout.strip().removeprefix("device code: "), done.stderr


@pytest.mark.parametrize(
    ("gpus", "setting", "code"),
    [
        ("", "", "sm_80 compute_80"),
        ("9.0 9.0", "", "sm_90 compute_90"),
        ("10.3 7.5 7.0", "", "sm_75 sm_103 compute_103"),
        ("7.0", "", "sm_80 compute_80"),
        ("13.0", "", "sm_120 compute_120"),
        ("9.0", "110 103 75", "sm_75 sm_103 sm_110 compute_110"),
        ("9.0", "all", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_110 sm_120 compute_120"),
    ],
)
def test_the_architectures_of_a_build(tmp_path, gpus, setting, code):
    assert device_code(tmp_path, gpus, CUDA_ARCHS=setting) == (code, "")


def test_architectures_that_nvcc_lacks(tmp_path):
    assert device_code(tmp_path, "", "70 75 90", CUDA_ARCHS="all") == ("sm_75 sm_90 compute_90", "")
    code, message = device_code(tmp_path, "", "75 90", CUDA_ARCHS="90 120")
    assert code == "sm_90 compute_90" and "leaving out 120" in message
    code, message = device_code(tmp_path, "", CUDA_ARCHS="9.0")
    assert not code and "supports: 75 80" in message and 'supports none of CUDA_ARCHS="9.0"' in message


def planned_commands(folder, top="", **variables):
    """What make would run to build the core with an nvcc that names this toolkit, or none as Debian's does."""
    cases = "--version) echo release 12.4;; --list-gpu-code) echo sm_90;;" + f" --dryrun) echo '#$ TOP={top}';;" * bool(
        top
    )
    (folder / "nvcc").write_text(f"#!/bin/sh\ncase $1 in {cases} esac\n")
    (folder / "nvcc").chmod(0o755)
    ours = {"NVCC": str(folder / "nvcc"), "CUDA_ARCHS": "90", "MAKEFLAGS": ""}
    settings = f"PYTHON={sys.executable}", f"BUILD={folder}/build", f"OUT={folder}/out"
    command = ["make", "-n", "-f", "src/Makefile", "core", *settings]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | ours | variables, text=True)


def test_a_toolkit_among_the_systems_files_builds_with_cudnn(tmp_path):
    commands = planned_commands(tmp_path, CUDNN_INCLUDE="/usr/include")
    assert "graph/engines.cc" in commands and "without cuDNN" not in commands
    assert "-isystem" not in commands and "-L/lib" not in commands


def test_a_toolkit_without_headers_says_why_cudnn_is_left_out(tmp_path):
    commands = planned_commands(tmp_path, top=tmp_path)
    assert "graph/engines.cc" not in commands and f"without cuDNN: the CUDA headers are not in {tmp_path}" in commands


def test_the_host_compiler_may_be_a_command(tmp_path):
    assert " -ccbin g++ -Xcompiler=-O1 " in planned_commands(tmp_path, CXX="ccache g++ -O1")
