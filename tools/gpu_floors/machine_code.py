"""How many instructions a round of a kernel's loop issues, read from what nvcc made of it."""

import heapq
import re
import subprocess
import sysconfig
import tempfile
from functools import cached_property
from pathlib import Path

_TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\w+)(.*);", re.MULTILINE)
_JUMPS = ("BRA", "BRX", "EXIT", "RET")


def kernel_name(demangled: str) -> str:
    """Without its return type and parameters, which the host's and the device's compilers spell differently."""
    return demangled.replace("(anonymous namespace)::", "").removeprefix("void ").partition("(")[0]


class Kernel:
    """A kernel's basic blocks. Its end leads back to its start, so that a kernel without a loop has one round."""

    def __init__(self, listing: str) -> None:
        self._opcodes: list[list[str]] = [[]]
        places: dict[str, int] = {}
        targets: list[list[str | int]] = [[1]]
        for label, predicate, opcode, operands in _LINE.findall(listing):
            if not label:
                self._opcodes[-1].append(opcode)
                if opcode not in _JUMPS:
                    continue
                goes_on = predicate or (opcode == "BRA" and "," in operands)
                targets[-1] = [*re.findall(r"\.L_x_\d+", operands), *[0] * (opcode == "EXIT")]
                targets[-1] += [len(targets)] * bool(goes_on)
            places[label] = len(targets)
            self._opcodes.append([])
            targets.append([len(targets) + 1])
        targets[-1] = []
        self._successors = [[places[to] if isinstance(to, str) else to for to in own] for own in targets]
        self._loops: dict[tuple[str, int], int] = {}

    def count(self, opcode: str) -> int:
        return sum(block.count(opcode) for block in self._opcodes)

    def round_length(self, opcode: str, times: int) -> int:
        """The instructions of the shortest loop that issues `opcode` so many times.

        A round outside any such loop, as at the edge of a tile, counts as the shortest with fewer.
        """
        if (opcode, times) not in self._loops:
            counts = [block.count(opcode) for block in self._opcodes]
            found = (self._loop_from(start, counts, times) for start, count in enumerate(counts) if 0 < count <= times)
            shortest = min(filter(None, found), default=0)
            self._loops[opcode, times] = shortest or (self.round_length(opcode, times - 1) + 1 if times else 0)
        return self._loops[opcode, times]

    def _loop_from(self, start: int, counts: list[int], times: int) -> int | None:
        """Dijkstra's search over pairs of a block and the count so far."""
        waiting, seen = [(len(self._opcodes[start]), start, counts[start])], set()
        while waiting:
            length, block, count = heapq.heappop(waiting)
            if count > times or (block, count) in seen:
                continue
            seen.add((block, count))
            if count == times and start in self._successors[block]:
                return length
            for following in self._successors[block]:
                heapq.heappush(waiting, (length + len(self._opcodes[following]), following, count + counts[following]))
        return None


class MachineCode:
    """The kernels of a core that was built for sm_90."""

    def __init__(self, library: Path) -> None:
        self._library = library.resolve()
        self._kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            with tempfile.NamedTemporaryFile() as file:
                file.write(self._cubins[name])
                file.flush()
                listing = subprocess.check_output([_TOOLS / "nvdisasm", "-c", file.name], text=True)
            _, *parts = re.split(r"^\.text\.(\S+):$", listing, flags=re.MULTILINE)
            self._kernels |= dict(zip(_names(parts[::2]), map(Kernel, parts[1::2]), strict=True))
        return self._kernels[name]

    @cached_property
    def _cubins(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.check_output([_TOOLS / "cuobjdump", "--extract-elf", ".sm_90.cubin", self._library], cwd=folder)
            cubins = [file.read_bytes() for file in Path(folder).iterdir()]
        return {
            name: cubin
            for cubin in cubins
            for name in _names([symbol.decode() for symbol in re.findall(rb"\0\.text\.(\w+)", cubin)])
        }


def _names(symbols: list[str]) -> list[str]:
    demangled = subprocess.check_output(["c++filt"], input="".join(f"{symbol}\n" for symbol in symbols), text=True)
    return [kernel_name(line) for line in demangled.splitlines()]
