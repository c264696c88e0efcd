from pathlib import Path

import pytest

from blocksparse.core import _c_api


def pytest_ignore_collect(collection_path):
    """Keeps the search for doctests from importing the tests' helpers: some are scripts, and some need PyTorch."""
    return (collection_path.suffix == ".py" and not collection_path.name.startswith("test_")) or None


def pytest_addoption(parser):
    parser.addoption("--core-library", type=Path, help="another build of the core to test, such as a sanitized one")
    parser.addoption("--forbid-skips", action="store_true", help="a test that skips fails instead")


def pytest_configure(config):
    if library := config.getoption("--core-library"):
        _c_api.CORE_LIBRARY = library.resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--forbid-skips"):
        report.outcome, report.longrepr = "failed", f"this test must run here, but: {report.longrepr[-1]}"
    return report
