"""`python -m blocksparse`, and the commands that errors offer. tests/install/ holds the installs themselves."""

import json
import re
import sys

import numpy as np
import pytest

import blocksparse
from blocksparse import __main__ as command
from blocksparse import _self_check, core
from blocksparse.core import _remedies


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
    monkeypatch.delitem(vars(blocksparse), "_ops", raising=False)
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
