import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import _cpu
from tests.guarded import guarded


def pytest_generate_tests(metafunc):
    # Not at import, which comes before --core-library has taken effect.
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", core.available_isas(), indirect=True)


@pytest.fixture
def isa(request):
    core.force_isa(request.param)
    yield request.param
    core.force_isa(None)


@pytest.fixture
def algorithm(request):
    core.force_cpu_algorithm(request.param)
    yield request.param
    core.force_cpu_algorithm(None)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    monkeypatch.setattr(_cpu, "scratch", lambda size: guarded(np.full(size, 0xFF, np.uint8)))
