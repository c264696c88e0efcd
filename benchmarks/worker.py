"""A framework in a process of its own, so that its thread pool and allocator disturb no other.

`Worker` is the handle; `python -m benchmarks.worker` is the process behind it.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from .problem import Array, Call

OURS = "ours"
_MODULES = {OURS: "ours", "torch": "torch_peers", "keras": "keras_peers"}
FRAMEWORKS = tuple(_MODULES)


class WorkerError(Exception):
    """A request failed, or was cut off."""


class Worker:
    """Runs the methods of a `_Server`. After a request is cut off, the next one starts a new process.

    `framework` is one of `FRAMEWORKS`, or a module of this package that has `configure` and `build`.
    """

    def __init__(self, framework: str, threads: int, environment: dict[str, str]) -> None:
        self.framework, self._threads, self._environment = framework, threads, environment
        self._problem: Any = None
        self._start()

    def load(self, problem: Any) -> None:
        """Sets the problem that the next requests are about."""
        self._problem, self._loaded = problem, False

    def ask(self, method: str, *arguments: Any, limit: float | None = None) -> Any:
        if self._process.poll() is not None:
            self.close()
            self._start()
        if self._problem is not None and not self._loaded:
            self._exchange("load", (self._problem,), None)
            self._loaded = True
        return self._exchange(method, arguments, limit)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _start(self) -> None:
        self._loaded = False
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, self.framework, str(self._threads), str(theirs.fileno())],
                cwd=Path(__file__).parents[1],
                env=os.environ | self._environment,
                pass_fds=[theirs.fileno()],
                stdout=self._log,
                stderr=self._log,
            )

    def _exchange(self, method: str, arguments: tuple[Any, ...], limit: float | None) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(limit):
                self.close()
                raise WorkerError(f"cut off after {limit:.0f} s")
            failure, reply = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            log = self._log.read()[-2000:]
            raise WorkerError(f"the {self.framework} process ended with status {status}:\n{log}") from None
        if failure:
            raise WorkerError(failure)
        return reply


class _Server:
    def __init__(self, framework: str, threads: int) -> None:
        self._module = importlib.import_module(f".{_MODULES.get(framework, framework)}", __package__)
        self._versions: dict[str, str] = self._module.configure(threads)

    def versions(self) -> dict[str, str]:
        return self._versions

    def load(self, problem: Any) -> None:
        self._problem = problem
        self._built: dict[str, dict[str, Call]] = {}
        self._warm: set[tuple[str, str]] = set()

    def result(self, name: str, pass_name: str) -> list[Array]:
        call = self._call(name, pass_name)
        self._warm.add((name, pass_name))
        return call.read(call.run())

    def sample(self, name: str, pass_name: str, duration: float) -> list[float]:
        """The seconds of each call, over about `duration`."""
        if (name, pass_name) not in self._warm:  # only after a restart
            self.result(name, pass_name)
        run, seconds = self._call(name, pass_name).run, list[float]()
        while sum(seconds) < duration:
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        # The first call finds cold caches and sleeping threads. A call that fills the turn alone hardly notices.
        return seconds[1:] or seconds

    def _call(self, name: str, pass_name: str) -> Call:
        if name not in self._built:
            self._built[name] = self._module.build(self._problem, name)
        return self._built[name][pass_name]


def settle() -> None:
    """Waits until this process's idle threads stop spinning, which would take a core from whoever is timed next."""
    interval = 0.01
    for _ in range(100):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 5:
            return


def _serve(server: _Server, connection: Connection) -> None:
    while True:
        method, arguments = connection.recv()
        try:
            reply = "", getattr(server, method)(*arguments)
        except Exception as error:  # a peer that cannot run a layer must not end the whole run
            reply = f"{type(error).__name__}: {error}", None
        settle()
        connection.send(reply)


if __name__ == "__main__":
    _serve(_Server(sys.argv[1], int(sys.argv[2])), Connection(int(sys.argv[3])))
