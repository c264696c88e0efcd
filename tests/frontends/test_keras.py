import os
import subprocess
import sys
from importlib.util import find_spec

from blocksparse.core import _c_api

from .ends import DEVICE


def test_each_back_end_prunes_trains_and_opens_what_the_others_saved(tmp_path):
    backends = ["jax", "torch", *["tensorflow"] * (DEVICE == "cpu" and find_spec("tensorflow") is not None)]
    for done, backend in enumerate(backends):
        command = [sys.executable, "-m", "tests.frontends.keras_script", _c_api.CORE_LIBRARY, tmp_path]
        run = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert run.stdout.count("opened") == done
