import gc
from contextlib import suppress
from pathlib import Path

import pytest

from blocksparse.core import _c_api, last_cuda_choice


def pytest_ignore_collect(collection_path):
    """Keeps the search for doctests from importing the tests' helpers: some are scripts, and some need PyTorch."""
    return (collection_path.suffix == ".py" and not collection_path.name.startswith("test_")) or None


def pytest_addoption(parser):
    parser.addoption("--core-library", type=Path, help="another build of the core to test, such as a sanitized one")
    parser.addoption("--forbid-skips", action="store_true", help='a skip fails, unless for want of "the processor"')


def pytest_configure(config):
    if library := config.getoption("--core-library"):
        _c_api.CORE_LIBRARY = library.resolve()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker("gpu_or_shim")


def pytest_collection_finish():
    """The frameworks are loaded by now. Each full collection of garbage would go through their million objects."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception:
        with suppress(ImportError):  # where the core has not been built
            item.user_properties.append(("candidate", last_cuda_choice()))  # for the report of `make gpu-check`
        raise


def _forbid_skip(config, report):
    """Nothing can be installed to make up for an instruction that the processor lacks, so that reason passes."""
    is_forbidden = report.skipped and not hasattr(report, "wasxfail") and config.getoption("--forbid-skips")
    if is_forbidden and "the processor" not in (reason := report.longrepr[-1]):
        report.outcome, report.longrepr = "failed", f"this test must run here, but: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))
