import numpy as np
import pytest

from blocksparse import _binding
from tests.guarded import guarded


@pytest.fixture(params=_binding.available_isas())
def isa(request):
    _binding.force_isa(request.param)
    yield request.param
    _binding.force_isa(None)


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    monkeypatch.setattr(_binding, "_host_scratch", lambda size: guarded(np.full(size, 0xFF, np.uint8)))
