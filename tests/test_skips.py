"""The options by which continuous integration makes sure that every test it selects does run."""

import shutil
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

@pytest.fixture
def gpu(): pytest.skip("no GPU")
def test_device(gpu): pass
def test_package(): pytest.importorskip("not_a_package")
def test_instructions(): pytest.skip("the processor has no such thing")
"""


def test_only_the_processor_excuses_a_skip(tmp_path):
    root = Path(__file__).parents[1]
    shutil.copy(root / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_none.py").write_text("import pytest; pytest.importorskip('not_a_package')")
    command = [sys.executable, "-m", "pytest", "-q", "-c", root / "pyproject.toml", "-p", "no:cacheprovider", tmp_path]
    options = ["--forbid-skips", "--continue-on-collection-errors", "-m", "not gpu_or_shim"]
    output = subprocess.run([*command, *options], capture_output=True, text=True).stdout
    assert "1 failed, 1 skipped, 1 deselected, 1 error" in output, output
