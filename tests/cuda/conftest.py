import gc
import os
import zlib

import pytest

from blocksparse import core
from blocksparse.core import _c_api
from tests.cuda.shim import Shim
from tests.cuda.stand_in import Engine, StandIn, library_path


def pytest_generate_tests(metafunc):
    # Not at import, which comes before --core-library has taken effect.
    own = any("kernel" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "kernel" in metafunc.fixturenames and not own:
        # These take few of the maps, dtypes and layouts, so each has a file of cases of its own.
        general = [name for name in core.cuda_kernels() if name not in ("persistent", "depthwise")]
        metafunc.parametrize("kernel", general, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except core.UnavailableError as error:
        # The cases are sized so that a forced kernel fits an H100.
        if "halo" in str(error) and not Shim.is_loaded() and core.cuda_device().shared_bytes < core.H100.shared_bytes:
            pytest.skip(str(error))
        raise


@pytest.fixture
def gpu(request, monkeypatch):
    """The description of a real GPU, or of the shim's, which gets another thread order in each test."""
    # So that a test knows which kernel it checks, and the plain kernel never stands in for a wrong one.
    monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", "0")
    _c_api.core().bs_cuda_skip_checks(True)
    request.addfinalizer(lambda: _c_api.core().bs_cuda_skip_checks(False))
    if not Shim.is_loaded():
        if problem := core.cuda_status().problem:
            pytest.skip(problem)
        yield core.cuda_device()
        return
    os.environ["BLOCKSPARSE_CUDNN_LIBRARY"] = str(library_path())  # the real one cannot use the shim's memory
    Shim().set(seed=zlib.crc32(request.node.name.encode()))
    yield core.cuda_device()
    Shim().reset()


@pytest.fixture
def tuning(gpu, monkeypatch, tmp_path):
    """Checks and times candidates, as for users. Gives the folder of the cache, which does not exist yet."""
    monkeypatch.delenv("BLOCKSPARSE_CUDA_TUNING")
    monkeypatch.setenv("BLOCKSPARSE_CACHE_DIR", str(tmp_path / "cache"))
    _c_api.core().bs_cuda_skip_checks(False)
    yield tmp_path / "cache"
    core.force_cuda_kernel(None)


@pytest.fixture
def shim(gpu):
    if not Shim.is_loaded():
        pytest.skip("needs the host shim")
    return Shim()


@pytest.fixture
def stand_in(shim):
    library = StandIn()
    library.script(Engine(5000))
    yield library
    library.reset()


@pytest.fixture
def cudnn(gpu, request):
    """The real cuDNN, or on the shim its stand-in."""
    if Shim.is_loaded():
        return request.getfixturevalue("stand_in").script(Engine(5000), Engine())
    try:
        core.cudnn_version()
    except core.UnavailableError as problem:
        pytest.skip(str(problem))


@pytest.fixture
def no_leaks(shim):
    gc.collect()
    before = shim["live_allocations"]
    yield
    shim.reset()
    gc.collect()
    assert shim["live_allocations"] == before


@pytest.fixture
def kernel(request, gpu):
    """Forces each kernel in turn. None leaves the choice to the core."""
    if request.param not in (None, "fma") and gpu.architecture < 80:
        pytest.skip("tensor-core kernels need sm_80")
    core.force_cuda_kernel(request.param)
    yield request.param
    core.force_cuda_kernel(None)


@pytest.fixture
def few_multiprocessors(gpu):
    """Lets the shim reach with a small batch what a real GPU needs a large one for."""
    if Shim.is_loaded():
        Shim().set(multiprocessors=3)


@pytest.fixture
def thread_order(gpu):
    """Seeds the shim's order of threads. A real GPU varies its own."""
    return lambda seed: Shim.is_loaded() and Shim().set(seed=seed)
