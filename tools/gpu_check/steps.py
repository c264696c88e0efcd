"""The steps, in order. To add one, write a function of a Check and list it in STEPS."""

import json
import os
import re
import shutil
import sys
from functools import partial

from . import ROOT, STAGED_CUDNN_HEADERS, STAGED_RESNET50, staged_packages
from .step import PYTHON, Check, FailedError, SkippedError, Step, is_installed
from .testing import in_parallel, run_tests

_PYCUDA_TESTS = "tests/cuda/test_pycuda_runner.py"
_FRONT_ENDS_ON_GPU = {
    "BLOCKSPARSE_TEST_DEVICE": "cuda",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several processes share the GPU
}
_UNTIMED = {"BLOCKSPARSE_CUDA_TUNING": "0"}  # for tests that hold results to the bounds of our own kernels
# For the benchmark to start Python and PyTorch, and to finish the layer that it is on.
_BENCHMARK_MARGIN_SECONDS = 25


def find_gpu(check: Check) -> str:
    listing = check.must_run("nvidia-smi", "--query-gpu=compute_cap,name,driver_version", "--format=csv,noheader")
    gpus = re.findall(r"^(\d+)\.(\d), (.*), (.*)$", listing, re.MULTILINE)
    if not gpus:
        raise FailedError(f"nvidia-smi lists no GPU: {listing.strip()}")
    check.architectures = sorted({major + minor for major, minor, *_ in gpus}, key=int)
    return "; ".join(
        dict.fromkeys(f"{name}, sm_{major}{minor}, driver {driver}" for major, minor, name, driver in gpus)
    )


def build_core(check: Check) -> str:
    _make(check, "core")
    # Without this, a core that cannot reach the GPU would only make the tests skip.
    return _ask_core(check, "'code for', *core.cuda_architectures(), 'on', core.cuda_device()")


def check_kernels(check: Check) -> str:
    elsewhere = (_PYCUDA_TESTS, "*/test_gpu_check*", "*/test_cudnn*")
    return run_tests(check, "tests/cuda", *(f"--ignore-glob={tests}" for tests in elsewhere), *in_parallel())


def check_cudnn(check: Check) -> str:
    """Never skipped: without cuDNN, large blocks would quietly run on our kernels."""
    try:
        version = _ask_core(check, "core.cudnn_version()")
    except FailedError as problem:
        cause = str(problem).splitlines()[-1]
        raise FailedError(f"there is no cuDNN path; `make gpu-stage` stages the headers\n{cause}") from None
    values = run_tests(check, "tests/cuda/test_cudnn_values.py", *in_parallel(), may_skip=False)
    full = run_tests(check, "tests/cuda/test_cudnn_full_gpu.py", may_skip=False)
    return f"cuDNN {version}: {values}, and {full} on a full GPU"


def measure_crossover(check: Check) -> str:
    return _measure(check, "crossover", "tools.gpu_check.crossover")


def sanitize(tool: str, check: Check) -> str:
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if not (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        raise SkippedError("compute-sanitizer is not installed")
    # The core checks every return code itself, and some tests provoke errors.
    command = [sanitizer, "--tool", tool, "--error-exitcode", "86", "--report-api-errors", "no"]
    try:
        return run_tests(check, "tests/cuda", "-m", "sanitizer_sample", under=command)
    except FailedError:
        if "Device not supported" in check.log.read_text(errors="replace"):
            raise SkippedError("compute-sanitizer does not support this device") from None
        raise


def check_pycuda(check: Check) -> str:
    environment = _reaching("pycuda")
    return run_tests(check, f"{_PYCUDA_TESTS}::TestOnAnyDriver", environment=environment, may_skip=False)


def check_tensorflow(check: Check) -> str:
    if not is_installed("tensorflow"):
        raise SkippedError("TensorFlow is not installed")
    script = "import tensorflow as tf; print('GPUs:', len(tf.config.list_physical_devices('GPU')))"
    if "GPUs: 0" in check.must_run(PYTHON, "-c", script):
        raise SkippedError("TensorFlow sees no GPU; tensorflow[and-cuda] has the libraries that it needs")
    _make(check, "tensorflow")
    return run_tests(check, "tests/tensorflow/test_gpu.py", environment=_UNTIMED, may_skip=False)


def check_front_end(framework: str, check: Check) -> str:
    if not is_installed(framework):
        raise SkippedError(f"{framework} is not installed")
    if framework == "jax":
        _make(check, "jax")
    tests = f"tests/frontends/test_{framework}.py", f"tests/frontends/test_alike.py::TestOn{framework.title()}"
    return run_tests(check, *tests, *in_parallel(), environment=_FRONT_ENDS_ON_GPU | _UNTIMED, may_skip=False)


def check_keras(check: Check) -> str:
    """Prunes and trains a small network on JAX and on PyTorch, to a known accuracy."""
    if not (is_installed("torch") and is_installed("jax")):
        raise SkippedError("it needs both PyTorch and JAX")
    _make(check, "jax")
    environment = _FRONT_ENDS_ON_GPU | _reaching("keras")
    return run_tests(check, "tests/frontends/test_keras.py", environment=environment, may_skip=False)


def _reaching(package: str) -> dict[str, str]:
    """The environment in which a package can be imported."""
    if is_installed(package):
        return {}
    staged = staged_packages(f"{sys.version_info.major}.{sys.version_info.minor}")
    if not (staged / package).is_dir():
        raise SkippedError(f"{package} is neither installed nor in {staged}; `make gpu-stage` puts it there")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(staged)]))}


def benchmark(check: Check) -> str:
    if not is_installed("torch"):
        raise SkippedError("PyTorch is not installed")
    seconds = max(check.seconds_left - _BENCHMARK_MARGIN_SECONDS, check.seconds_left / 2)
    output = _measure(check, "benchmark", "benchmarks.gpu", f"--seconds={seconds:.0f}", "--dtypes=float16")
    return f"{len(check.notes.measured['results'])} passes checked and timed\n" + output.partition("\nLeft out:")[0]


def run_resnet50(check: Check) -> str:
    if missing := [name for name in ("torch", "sklearn", "PIL") if not is_installed(name)]:
        raise SkippedError(f"{missing[0]} is not installed")
    weights = [f"--weights={STAGED_RESNET50}"] if STAGED_RESNET50.is_file() else []
    return _measure(check, "resnet50", "benchmarks.gpu.resnet50", *weights)


def _measure(check: Check, name: str, module: str, *options: str) -> str:
    """Runs a program, and takes what it has written as JSON into the notes, however it ends."""
    record = check.build / f"{name}.json"
    record.unlink(missing_ok=True)
    files = f"--core-library={check.core_library}", f"--json={record}"
    try:
        return check.must_run(PYTHON, "-W", "ignore", "-m", module, *files, *options, *check.arguments[name]).rstrip()
    finally:
        check.notes.measured = json.loads(record.read_text()) if record.exists() else {}
        check.notes.faults += check.notes.measured.pop("faults", [])
        check.notes.left_out += check.notes.measured.pop("skipped", [])


def _ask_core(check: Check, expressions: str) -> str:
    script = (
        "import pathlib, sys; from blocksparse import core; core._c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1]); "
        f"print({expressions})"
    )
    return check.must_run(PYTHON, "-c", script, check.core_library).splitlines()[-1]


def _make(check: Check, target: str) -> None:
    """Into a folder of its own, so that the checkout's build keeps its other architectures."""
    # Make cannot take a space in a target's name, and the checkout's own path may have one.
    folder = os.path.relpath(check.build, ROOT)
    settings = [f"BUILD={folder}", f"OUT={folder}", f"CUDA_ARCHS={' '.join(check.architectures)}", f"PYTHON={PYTHON}"]
    if STAGED_CUDNN_HEADERS.is_dir():
        settings.append(f"CUDNN_INCLUDE={os.path.relpath(STAGED_CUDNN_HEADERS, ROOT)}")
    check.must_run("make", f"-j{len(os.sched_getaffinity(0))}", "-f", "src/Makefile", target, *settings)


# The most valuable first. Each share is about the seconds that the step may take on an H100 with 16 cores.
STEPS = [
    Step("gpu", find_gpu, 5, needs=()),
    Step("build", build_core, 80, needs=("gpu",)),
    Step("kernels", check_kernels, 55),
    Step("resnet50", run_resnet50, 45),
    Step("benchmark", benchmark, 75),
    Step("cudnn", check_cudnn, 35),
    Step("torch", partial(check_front_end, "torch"), 35),
    Step("jax", partial(check_front_end, "jax"), 25),
    Step("tensorflow", check_tensorflow, 100 if is_installed("tensorflow") else 1),
    Step("memcheck", partial(sanitize, "memcheck"), 20),
    Step("racecheck", partial(sanitize, "racecheck"), 20),
    Step("pycuda", check_pycuda, 5),
    Step("keras", check_keras, 45),
    Step("crossover", measure_crossover, 15),
]
