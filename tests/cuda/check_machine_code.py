"""What nvcc made of the kernels. It needs the `cuda-test` tools, so only `make test-cuda` collects it."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from blocksparse.core import _c_api, cuda_architectures

TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")


def output_of(*command, file=None, folder=None):
    environment = os.environ | {"NVDISASM_PATH": str(TOOLS)}
    arguments = [*command, file or _c_api.CORE_LIBRARY]
    return subprocess.check_output(arguments, text=True, env=environment, cwd=folder)


def cuobjdump(*options, **places):
    return output_of(TOOLS / "cuobjdump", *options, **places)


def machine_architectures():
    return [name for name in cuda_architectures() if name.startswith("sm_")]


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        metafunc.parametrize("architecture", [name for name in machine_architectures() if name != "sm_75"])


def test_the_library_holds_what_it_says_for_every_source():
    *machine, virtual = cuda_architectures()
    assert machine == machine_architectures() and virtual == machine[-1].replace("sm_", "compute_")
    sources = len(re.findall(r"\.(sm_\d+)\.ptx", listed := cuobjdump("--list-ptx")))
    assert sources and listed.count(f".{machine[-1]}.ptx") == sources
    assert sorted(re.findall(r"\.(sm_\d+)\.cubin", cuobjdump("--list-elf"))) == sorted(machine * sources)


def test_no_kernel_spills_or_has_local_memory():
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage"))
    assert len(usage) >= 41 * len(machine_architectures())
    assert [name for name, stack, local in usage if int(stack) or int(local)] == []


def test_tensor_core_kernels_have_their_instructions(architecture, tmp_path):
    cuobjdump("--extract-elf", f".{architecture}.cubin", folder=tmp_path)
    files = [file for file in tmp_path.iterdir() if b"mma_" in file.read_bytes()]  # the others take far longer
    functions = "".join(cuobjdump("-sass", file=file) for file in files).split("Function : ")[1:]
    kernels = [(found, code) for code in functions if (found := re.match(r"\S*mma_(\w+?)_kernelI(\w+?)Li", code))]
    assert len(kernels) >= 18
    for found, code in kernels:
        kind, element = found.groups()
        is_float = element == "f"
        product = "1688.F32.TF32" if is_float else "16816.F32.BF16" if "BFloat16" in element else "16816.F32 "
        loads = [] if is_float and kind == "correlate" else ["LDSM"]  # which cannot transpose floats
        for instruction in [f"HMMA.{product}", "LDGSTS", *loads]:
            assert instruction in code, f"{found[0]} lacks {instruction}"


@pytest.mark.parametrize("kind", ["--defined-only", "--undefined-only"])
def test_no_cuda_symbol_is_dynamic(kind):
    """TensorFlow exports its own, and either side's calls would silently bind to the other's."""
    symbols = [line.split()[-1] for line in output_of("nm", "-D", kind).splitlines()]
    assert symbols
    assert [name for name in symbols if re.match(r"_*(cuda|cudnn|nvrtc|cu[A-Z])", name)] == []
    assert kind != "--defined-only" or all(name.startswith("bs_") for name in symbols)
