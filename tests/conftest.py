from pathlib import Path

from blocksparse import _c_api

# A script for a process of its own. Importing it to look for doctests would turn eager execution off.
collect_ignore = ["tensorflow/v1_script.py"]


def pytest_addoption(parser):
    parser.addoption("--core-library", type=Path, help="another build of the core to test, such as a sanitized one")


def pytest_configure(config):
    if library := config.getoption("--core-library"):
        _c_api.CORE_LIBRARY = library.resolve()
