"""Each way to install gives a package that works outside the checkout. Run by `make test-install`."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OWN_TENSORFLOW = metadata.version("tensorflow").rsplit(".", 1)[0]
OLDER_TENSORFLOW = "2.21"

VARIABLES = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
VARIABLES |= {"NVCC": ""} | ({"CXX": "ccache g++"} if shutil.which("ccache") else {})

TRAIN = """
import sys, keras, numpy as np, blocksparse
assert blocksparse.__file__.startswith(sys.prefix), blocksparse.__file__
keras.utils.set_random_seed(0)
images = np.random.default_rng(0).standard_normal((32, 6, 6, 8)).astype("float32")
layer = blocksparse.layers.BlocksparseConv(blocksparse.ChannelMap.grouped(8, 8, 2), 3, padding="same")
model = keras.Sequential([keras.Input((6, 6, 8)), layer])
model.compile(keras.optimizers.Adam(0.03), "mse")
losses = model.fit(images, images, batch_size=8, epochs=10, verbose=0).history["loss"]
assert losses[-1] < losses[0] / 4, losses
"""


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, env=VARIABLES, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, done.stdout
    return done.stdout


class Environment:
    """Starts with this Python's packages on its path, which spares a download of TensorFlow."""

    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
        (packages,) = folder.glob("lib/python*/site-packages")
        self._borrowed = packages / "borrowed.pth"
        self._borrowed.write_text(sysconfig.get_path("purelib"))

    def python(self, *arguments, status=0):
        return run(self.folder / "bin" / "python", *arguments, cwd=self.folder, status=status)

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--no-compile", *arguments)

    def build_and_install(self, source):
        self.install("setuptools>=77")
        self.install("--no-build-isolation", "--no-cache-dir", source)

    def change_tensorflow(self, requirement):
        self._borrowed.unlink()
        self.install(requirement, "keras<3.17")  # which was borrowed too

    def assert_works(self):
        assert re.search(r"^XLA, CPU +ok$", self.python("-m", "blocksparse"), re.MULTILINE)
        self.python("-c", TRAIN)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name) and name != ".venv":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def built(kind, repository):
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('{kind}')", cwd=repository)
    (archive,) = (repository / kind).iterdir()
    return archive


def test_a_wheel_beside_tensorflow_and_then_tensorflow_cpu(environment, repository):
    environment.install(built("wheel", repository))
    assert f"=={OWN_TENSORFLOW}.*" in environment.python(
        "-c", "from importlib.metadata import requires; print(requires('blocksparse'))"
    )
    environment.assert_works()
    assert "exactly once" in run("bin/blocksparse-lut", "check", "--grouped", "4", cwd=environment.folder)
    environment.change_tensorflow(f"tensorflow-cpu=={OWN_TENSORFLOW}.*")
    environment.assert_works()


def test_a_plain_build_serves_each_extra_and_installs_no_other(environment, repository):
    environment._borrowed.unlink()
    environment.python("-m", "pip", "wheel", "--no-deps", repository)
    (wheel,) = environment.folder.glob("*.whl")
    for extra in ("jax", "torch"):
        environment.install(f"{wheel}[{extra}]")
        environment.python("-c", f"import blocksparse.{extra}")
        environment.python("-m", "blocksparse")
    for name in ("tensorflow", "keras", "matplotlib", "wrapt"):
        assert f"No module named '{name}'" in environment.python("-c", f"import {name}", status=1)
    environment.install(f"{wheel}[tensorflow]")
    environment.assert_works()


def test_keras_on_jax_from_a_build_without_tensorflow(environment, repository, monkeypatch):
    monkeypatch.setitem(VARIABLES, "BLOCKSPARSE_TENSORFLOW", "0")
    environment._borrowed.unlink()
    environment.install(f"{repository}[jax,keras]")
    assert "No module named 'tensorflow'" in environment.python("-c", "import tensorflow", status=1)
    environment.python("-m", "blocksparse")
    monkeypatch.setitem(VARIABLES, "KERAS_BACKEND", "jax")
    environment.python("-c", TRAIN)


def test_the_sdist(environment, repository):
    environment.build_and_install(built("sdist", repository))
    environment.assert_works()


def test_a_git_url_and_then_the_command_that_rebuilds_for_an_older_tensorflow(environment, repository):
    environment.build_and_install(f"git+{repository.as_uri()}")
    environment.assert_works()

    environment.change_tensorflow(f"tensorflow-cpu=={OLDER_TENSORFLOW}.*")
    message = environment.python("-c", "import blocksparse.layers", status=1)
    assert re.search(rf"built for TensorFlow {OWN_TENSORFLOW}\S+, but {OLDER_TENSORFLOW}\S+ is installed", message)
    assert f"'tensorflow-cpu=={OWN_TENSORFLOW}.*'" in message and "undefined symbol" not in message

    run("sh", "-c", re.search(r"Rebuild it:\n(.*)", message)[1], cwd=environment.folder)
    environment.assert_works()
    environment.python("-m", "pip", "check")
