import numpy as np
import pytest

from blocksparse import core
from tests.guarded import guarded


@pytest.fixture(params=core.available_isas())
def isa(request):
    core.force_isa(request.param)
    yield request.param
    core.force_isa(None)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    monkeypatch.setattr(core, "_host_scratch", lambda size: guarded(np.full(size, 0xFF, np.uint8)))
