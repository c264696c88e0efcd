"""The processor: its name, its peak, and how all contenders are held to the same part of it."""

import os
import platform
import re
import shlex
import subprocess
import time
from pathlib import Path

IS_X86 = platform.machine() == "x86_64"

ISA_LIMITS = {
    "avx2": {
        "BLOCKSPARSE_CPU_ISA": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    }
}


def name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.machine()


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def confine(threads: int) -> None:
    """Keeps child processes on `threads` CPUs. TensorFlow has two pools, and would otherwise spread over more."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


class OtherLoad:
    """Watches for other programs. OpenMP suffers most from them, so a busy machine would flatter us against PyTorch."""

    def __init__(self) -> None:
        self._start, self._used = time.perf_counter(), self._seconds()

    def cpus(self) -> float:
        """How many they kept busy on average; 0 where the system does not tell. Our own children must have ended."""
        return max(0.0, (self._seconds() - self._used) / (time.perf_counter() - self._start))

    @staticmethod
    def _seconds() -> float:
        stat = Path("/proc/stat")
        if not stat.exists():
            return 0
        user, nice, system, _, _, _, _, stolen = map(int, stat.read_text().split()[1:9])
        return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def environment(threads: int, isa: str | None) -> dict[str, str]:
    """The variables for every contender's process."""
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    if IS_X86:
        # TensorFlow turns oneDNN on by itself only for the newest processors.
        variables["TF_ENABLE_ONEDNN_OPTS"] = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1")
    return variables | (ISA_LIMITS[isa] if isa else {})


def fma_peak(threads: int, isa: str | None) -> float:
    """The float32 GFLOP/s of `threads` threads that do nothing but multiply and add."""
    source = Path(__file__).with_name("peak.cc")
    # Built each time, because it is built for this very processor.
    program = source.parents[1] / "build" / "benchmarks" / f"peak-{os.getpid()}"
    program.parent.mkdir(parents=True, exist_ok=True)
    target = ["-mavx2", "-mfma"] if isa == "avx2" else ["-march=native"] if IS_X86 else []
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread", *target]
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    try:
        return float(subprocess.check_output([program, str(threads)]))
    finally:
        program.unlink()
