"""What a step is given, and what it hands back."""

import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import ROOT

_TAIL_LINES = 25


class SkippedError(Exception):
    """The step cannot run on this machine."""


class FailedError(Exception):
    pass


class Finished(NamedTuple):
    status: int
    output: str

    def failure(self, what: str) -> FailedError:
        tail = [line[:200] for line in self.output.splitlines()[-_TAIL_LINES:]]
        return FailedError("\n".join([f"{what} ended with status {self.status}", *tail]))


@dataclass
class Notes:
    """What a step has to report, even if it fails. A fault has a `layer`, a `candidate` and a `fault`."""

    left_out: list[str] = field(default_factory=list)
    faults: list[dict[str, str]] = field(default_factory=list)
    measured: dict[str, Any] = field(default_factory=dict)


@dataclass
class Check:
    """What the steps share. `log`, `deadline` and `notes` belong to the step that is running."""

    build: Path
    out: Path
    arguments: Mapping[str, Sequence[str]]  # that the user has added for a program, such as "pytest"
    architectures: list[str] = field(default_factory=list)
    log: Path = Path(os.devnull)
    deadline: float = 0
    notes: Notes = field(default_factory=Notes)

    @property
    def tuner_cache(self) -> Path:
        return self.build / "tuner-cache"

    @property
    def core_library(self) -> Path:
        return self.build / "libblocksparse_core.so"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, *command: str | Path, environment: Mapping[str, str] | None = None) -> Finished:
        """Runs a command into the log. At the deadline it is ended, with all that it started."""
        variables = os.environ | {"PYTHONUNBUFFERED": "1", "BLOCKSPARSE_CACHE_DIR": str(self.tuner_cache)}
        variables |= environment or {}
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, command)), file=log, flush=True)
            start = log.tell()
            try:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
                )
            except OSError as problem:
                raise FailedError(f"cannot run {command[0]}: {problem.strerror}") from None
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(self.seconds_left, 0))
        finally:
            if is_late := process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        finished = Finished(process.wait(), self.log.read_bytes()[start:].decode(errors="replace"))
        if is_late:
            raise finished.failure("out of time, so it was")
        return finished

    def must_run(self, *command: str | Path) -> str:
        finished = self.run(*command)
        if finished.status:
            raise finished.failure(Path(command[0]).name)
        return finished.output


class Step(NamedTuple):
    """`run` returns what to show for the step. No earlier step can take its `share` of the time."""

    name: str
    run: Callable[[Check], str]
    share: float
    needs: tuple[str, ...] = ("build",)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


PYTHON = sys.executable
