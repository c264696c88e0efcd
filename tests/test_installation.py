"""`python -m blocksparse`, and the commands that errors offer. tests/install/ holds the installs themselves."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blocksparse
from blocksparse import __main__ as command
from blocksparse import _self_check, core
from blocksparse.core import _remedies

OPTIONAL = {"tensorflow", "keras", "torch", "jax", "jaxlib", "matplotlib", "onnx", "wrapt", "h5py"}
# The path finder is made blind to the packages, so that they are missing in just the way that uninstalled ones are.
HIDE = """
import sys
from importlib.machinery import PathFinder
find_spec, hidden = PathFinder.find_spec, sys.argv[1:]
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find_spec(name, *rest)
"""


def run_with_only(packages, script):
    command = [sys.executable, "-c", HIDE + script, *OPTIONAL - set(packages)]
    variables = os.environ | {"KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def errors_with_only(packages, *statements):
    catching = "try: {}\nexcept ImportError as problem: print(problem)\n"
    return run_with_only(packages, "import blocksparse\n" + "".join(map(catching.format, statements))).splitlines()


def test_the_command_needs_no_extra():
    output = run_with_only([], "import runpy; del sys.argv[1:]; runpy.run_module('blocksparse', run_name='__main__')")
    assert re.search(r"^CPU, baseline +ok$", output, re.MULTILINE) and "XLA" not in output


def test_pytorch_needs_no_other_extra():
    pytest.importorskip("torch")
    script = """
import torch
from blocksparse.torch import BlocksparseConv, sparsify
model = sparsify(torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3)), density=0.25)
assert isinstance(model[0], BlocksparseConv) and model(torch.ones(1, 64, 4, 4)).shape == (1, 64, 2, 2)
"""
    run_with_only(["torch"], script)


def test_jax_needs_no_other_extra():
    pytest.importorskip("jax")
    run_with_only(["jax", "jaxlib", "wrapt"], "from blocksparse.jax import conv")


def test_what_needs_a_missing_extra_names_it_in_one_line():
    plan = "blocksparse.lut.Plan(blocksparse.ChannelMap.depthwise(1), blocksparse.lut.Window(1).on(2))"
    extras = {
        **{f"import blocksparse.{name}": name for name in ("keras", "tensorflow", "torch", "jax", "onnx")},
        "import blocksparse.conv": "tensorflow",
        "blocksparse.layers": "keras",
        "from blocksparse import sparsify": "keras",
        "blocksparse.BlocksparseConv": "tensorflow",
        "blocksparse.pruning.Report(()).plot('unused.png')": "plot",
        f"from blocksparse.lut import inspector; inspector.plot({plan})": "plot",
    }
    lines = errors_with_only([], *extras)
    assert [re.search(r"pip install '\.\[(\w+)\]'", line)[1] for line in lines] == list(extras.values())


def test_keras_without_its_default_back_end_names_both_remedies():
    (line,) = errors_with_only(["keras", "h5py"], "blocksparse.layers")
    assert "'.[tensorflow]'" in line and "KERAS_BACKEND" in line


def test_the_command_reports_the_build_and_checks_every_back_end(capsys):
    assert command.main() == 0
    lines = dict(re.findall(r"^(.+?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))
    assert lines["Instruction set"].startswith(core.current_isa())
    assert lines["NumPy"].startswith(np.__version__)
    assert lines["CUDA"].startswith("built for" if core.cuda_architectures() else "not in this build")
    checked = {name for name, outcome in lines.items() if outcome == "ok"}
    assert checked >= {"TensorFlow, CPU", "XLA, CPU", *(f"CPU, {isa}" for isa in core.available_isas())}


@pytest.mark.parametrize("fault", [0.125, np.nan, "driver"])
def test_a_broken_back_end_fails_the_command_and_hides_no_other(monkeypatch, capsys, fault):
    def sound():
        return _self_check._on_cpu("baseline")

    def broken():
        if fault == "driver":
            raise RuntimeError("no driver")
        results = sound()
        results[-1][-1] += fault
        return results

    monkeypatch.setattr(_self_check, "back_ends", lambda: [("broken", broken), ("sound", sound)])
    assert command.main() == 1
    assert re.search(r"^broken +FAILED: (off by|no driver).*\nsound +ok$", capsys.readouterr().out, re.MULTILINE)


def test_ops_that_do_not_load_fail_the_command_after_the_core_is_checked(monkeypatch, capsys):
    monkeypatch.delitem(vars(blocksparse), "tensorflow", raising=False)
    monkeypatch.setitem(sys.modules, "blocksparse.tensorflow", None)
    assert command.main() == 1
    assert re.search(r"baseline +ok\n(?s:.*)FAILED: .*blocksparse.tensorflow", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "12ab"}}, " git+file:///a@12ab"),
        ({"url": "file:///a.tar.gz", "archive_info": {}}, " file:///a.tar.gz"),
        ({"url": "file:///a", "dir_info": {}, "subdirectory": "b"}, " 'file:///a#subdirectory=b'"),
        ({"url": "file:///a.whl", "archive_info": {}}, " .  # in blocksparse's source folder"),
        (None, " .  # in blocksparse's source folder"),
    ],
)
def test_the_command_that_rebuilds_names_the_source_of_the_install(monkeypatch, tmp_path, origin, ending):
    if origin:
        (record := tmp_path / "blocksparse-0.1.0.dist-info").mkdir()
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(_remedies, "_ROOT", tmp_path)
    assert _remedies.rebuild_command().endswith(f"--no-build-isolation{ending}")
