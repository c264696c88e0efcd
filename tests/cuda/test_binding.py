"""blocksparse.core on GPU arrays: the array interface, streams, devices and bad input."""

import copy
import doctest
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import CorePlan, DeviceArray, _c_api
from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import DTYPES, make_plan
from tests.oracle import answer

PLAN = make_plan(ChannelMap.grouped(8, 8, 2), 3, 6)
# Small whole numbers, whose sums are exact in every dtype.
IMAGES, WEIGHTS = (
    np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in [(2, 6, 8), PLAN.weight_count]
)
WANTED = answer(PLAN, "fprop", IMAGES, WEIGHTS)


def foreign(array, **changes):
    """Another library's view of a DeviceArray."""
    interface = array.__cuda_array_interface__ | {"stream": None} | changes
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


@pytest.fixture
def arrays(gpu):
    return [DeviceArray.from_numpy(array) for array in (IMAGES, WEIGHTS, np.full_like(IMAGES, np.nan))]


@pytest.fixture
def calls(shim, monkeypatch):
    """Each run and each wait, with its stream."""
    seen = []
    for function, describe in [
        ("bs_run", lambda _, call: ("run", call.cuda.stream or 0)),
        ("bs_cuda_order", lambda _, earlier, later: (later, "waits for", earlier)),
    ]:
        real = getattr(_c_api.core(), function)

        def spy(*arguments, real=real, describe=describe):
            seen.append(describe(*arguments))
            real(*arguments)

        monkeypatch.setattr(_c_api.core(), function, spy)
    return seen


@pytest.mark.sanitizer_sample
@pytest.mark.parametrize("dtype", DTYPES)
def test_gpu_arrays_give_a_gpu_array(gpu, dtype):
    images = DeviceArray.from_numpy(np.asfortranarray(IMAGES.astype(DTYPES[dtype])))
    result = CorePlan(PLAN).run("fprop", foreign(images), DeviceArray.from_numpy(WEIGHTS.astype(DTYPES[dtype])))
    assert repr(result) == f"DeviceArray(shape=(2, 6, 8), dtype={dtype}, device=0)"
    np.testing.assert_array_equal(result.numpy().astype(np.float64), WANTED)


def lent(array, versioned):
    """Another library's array, which speaks DLPack alone: version 1, or that before it."""
    export = array.__dlpack__ if versioned else lambda stream: array.__dlpack__(stream=stream)
    return SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_there_and_back(gpu, dtype, versioned):
    given = IMAGES, WEIGHTS, np.full_like(IMAGES, np.nan)
    images, weights, out = (DeviceArray.from_numpy(array.astype(DTYPES[dtype])) for array in given)
    CorePlan(PLAN).run("fprop", lent(images, versioned), lent(weights, versioned), out=lent(out, versioned))
    np.testing.assert_array_equal(out.numpy().astype(np.float64), WANTED)


def test_dense_strides_and_read_only_inputs_are_taken(arrays):
    images, weights, out = arrays
    start = images.__cuda_array_interface__["data"][0]
    first = foreign(images, shape=(1, 6, 8), strides=(12345, 32, 4), data=(start, True), version=2)
    target = foreign(out, shape=(1, 6, 8))
    assert CorePlan(PLAN).run("fprop", first, weights, out=target) is target
    np.testing.assert_array_equal(out.numpy()[0], WANTED[0])
    assert np.isnan(out.numpy()[1]).all()


@pytest.mark.parametrize("address", [0, None, 3])
def test_an_empty_array_needs_no_pointer(arrays, address):
    empty = foreign(arrays[0], shape=(0, 6, 8), data=(address, False), strides=(0, 0, 0))
    assert CorePlan(PLAN).run("fprop", empty, arrays[1]).numpy().shape == (0, 6, 8)
    assert CorePlan(PLAN).run("updat", empty, empty).numpy().tolist() == [0] * len(WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": (192, 4, 24)}, "source must be C-contiguous"),
        ({"mask": object()}, "source must not have a mask"),
        ({"stream": 0}, "source names stream 0"),
        ({"typestr": ">f4"}, "byte order"),
        ({"typestr": "<i4"}, "dtype must be one of"),
        ({"typestr": "|V2", "descr": [("a", "|u1"), ("b", "|u1")]}, "dtype must be one of"),
        ({"typestr": "<f8", "shape": (1, 6, 8)}, "filter must be float64"),
        ({"shape": (2, 8, 6)}, "input must have 8 channels on axis 2, got 6"),
        ({"data": (0, False)}, "null pointer"),
        ({"data": (IMAGES.ctypes.data, False)}, "source: .* not in the memory of a GPU"),
    ],
)
def test_a_bad_interface_is_refused(arrays, changes, message):
    with pytest.raises(ValueError, match=message):
        CorePlan(PLAN).run("fprop", foreign(arrays[0], **changes), arrays[1])


def test_a_bad_call_on_a_gpu_is_refused(arrays):
    images, weights, out = arrays
    locked = foreign(out, data=(out.__cuda_array_interface__["data"][0], True))
    for options, message in [
        ({"out": locked}, "out is read-only"),
        ({"out": foreign(images)}, "out must not overlap source"),
        ({"bias": np.zeros(8, np.float32)}, "bias must be on the GPU"),
        ({"threads": 2}, "threads is for arrays on the host"),
        ({"stream": "default"}, "stream must be an integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            CorePlan(PLAN).run("fprop", images, weights, **options)
    with pytest.raises(ValueError, match="device must be an integer from 0"):
        DeviceArray([1], "float32", device=core.cuda_status().device_count)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(images)


def test_a_bad_call_on_the_host_is_refused():
    plan, both = CorePlan(PLAN), np.zeros((4, 6, 8), np.float32)
    both[:2] = IMAGES
    np.testing.assert_array_equal(plan.run("fprop", both[:2], WEIGHTS, out=both[2:]), WANTED)
    for options, message in [
        ({"out": both[1:3]}, "out must not overlap source"),
        ({"out": both[2:], "bias": both[3, 5]}, "out must not overlap bias"),
        ({"out": np.frombuffer(IMAGES.tobytes(), np.float32).reshape(2, 6, 8)}, "out is read-only"),
        ({"out": np.asfortranarray(IMAGES)}, "out must be C-contiguous"),
        ({"stream": 1}, "stream is for arrays on a GPU"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.run("fprop", both[:2], WEIGHTS, **options)
    with pytest.raises(TypeError, match=r"operand must be a NumPy array or .* got list"):
        plan.run("fprop", IMAGES, WEIGHTS.tolist())
    with pytest.raises(ValueError, match="stream is for arrays on a GPU"):
        plan.bind("fprop", IMAGES, WEIGHTS, stream=2)


@pytest.mark.parametrize(
    ("named", "stream", "expected"),
    [
        ((None, None, None), None, [("run", 0)]),
        ((None, None, None), 64, [("run", 64)]),
        ((None, 64, 64), None, [("run", 64)]),
        ((1, 1, None), 0, [("run", 0)]),
        ((64, 128, 64), None, [(64, "waits for", 128), ("run", 64), (128, "waits for", 64)]),
        ((1, None, None), 64, [(64, "waits for", 0), ("run", 64), (0, "waits for", 64)]),
    ],
)
def test_only_other_streams_are_waited_for(arrays, calls, named, stream, expected):
    images, weights, out = (foreign(array, stream=own) for array, own in zip(arrays, named, strict=True))
    CorePlan(PLAN).run("fprop", images, weights, out=out, stream=stream)
    assert calls == expected


def test_a_pass_on_a_stream_of_its_own_never_makes_the_host_wait(arrays, shim):
    bound = CorePlan(PLAN).bind("fprop", *map(foreign, arrays[:2]), stream=64)
    bound()  # uploads the tables
    before = {name: shim[name] for name in ("synchronizations", "stream_waits", "live_events")}
    result = bound()
    with shim.capture():
        bound()
    assert {name: shim[name] - count for name, count in before.items()} == {
        "synchronizations": 0,
        "stream_waits": 2,  # the result belongs to the default stream
        "live_events": 0,
    }
    np.testing.assert_array_equal(result.numpy(), WANTED)


def test_work_on_one_gpu_makes_no_context_on_another(shim):
    def work():
        images, weights = (DeviceArray.from_numpy(array, device=1) for array in (IMAGES, WEIGHTS))
        return CorePlan(PLAN).run("fprop", images, weights).numpy()

    gc.collect()
    shim.set(devices=2, devices_with_contexts=0)
    with ThreadPoolExecutor(1) as new_thread:
        np.testing.assert_array_equal(new_thread.submit(work).result(), WANTED)
    assert shim["devices_with_contexts"] == 0b10


def test_a_pass_runs_on_the_device_of_its_arrays(shim, no_leaks):
    shim.set(devices=2)
    images, weights = (DeviceArray.from_numpy(array, device=1) for array in (IMAGES, WEIGHTS))
    result = CorePlan(PLAN).run("fprop", images, weights)
    assert result.device == 1
    np.testing.assert_array_equal(result.numpy(), WANTED)
    with pytest.raises(ValueError, match="one GPU, got source on 1, operand on 0"):
        CorePlan(PLAN).run("fprop", images, DeviceArray.from_numpy(WEIGHTS))


def test_a_bound_pass_keeps_its_arrays_and_only_launches(shim, no_leaks):
    bound = CorePlan(PLAN).bind("fprop", DeviceArray.from_numpy(IMAGES), DeviceArray.from_numpy(WEIGHTS))
    bound()  # uploads the tables
    before = [shim[name] for name in ("copies", "synchronizations", "live_allocations")]
    result = bound()
    assert [shim[name] for name in ("copies", "synchronizations", "live_allocations")] == before
    np.testing.assert_array_equal(result.numpy(), WANTED)
    bound.close()
    with pytest.raises(ValueError, match="closed"):
        bound()


def test_no_device_is_a_status_and_then_an_error(shim):
    shim.set(devices=0)
    count, problem = core.cuda_status()
    assert count == 0 and "no CUDA-capable device" in problem
    with pytest.raises(core.UnavailableError, match="no CUDA-capable device"):
        DeviceArray.from_numpy(IMAGES)


def test_the_choice_needs_no_device_and_follows_its_arguments():
    plan = CorePlan(make_plan(ChannelMap.grouped(64, 64, 4), (3, 3), (32, 32)))

    def kernel(dtype, **options):
        choice = plan.explain_cuda("bprop", batch=64, dtype=dtype, **options)
        assert str(choice).startswith(f"bprop on {choice.kernel}:")
        return choice.kernel.rstrip("0123456789")

    assert [kernel("float16"), kernel("float32"), kernel("float32", allow_tf32=True)] == ["persistent", "fma", "mma"]
    assert kernel("float16", device=core.CudaDevice(75, 40, 65536)) == "fma"


@pytest.mark.parametrize("owner", [DeviceArray, core.BoundPass])
def test_the_examples_that_need_a_gpu(gpu, owner):
    names = {"np": np, "ChannelMap": ChannelMap, "Plan": Plan, "Window": Window, **vars(core)}
    example = doctest.DocTestParser().get_doctest(owner.__doc__.replace("# doctest: +SKIP", ""), names, "", "", 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.real_gpu
def test_pytorch_tensors_on_their_own_stream(gpu):
    if hasattr(_c_api.core(), "bs_shim_get"):
        pytest.skip("needs a real GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        images, weights = (torch.from_numpy(array).to("cuda", torch.bfloat16) for array in (IMAGES, WEIGHTS))
        out = CorePlan(PLAN).run("fprop", images, weights, out=torch.empty_like(images), stream=stream.cuda_stream)
        np.testing.assert_array_equal(out.float().cpu().numpy(), WANTED)
