"""Times whole networks after `sparsify(fuse=True)` beside the stock ones in each peer, after checking every result."""

import argparse
import statistics
import sys
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from .. import machine
from ..worker import Worker, WorkerError
from .case import CASES, PASSES, Case, Job

_MODULES = {"ours": "keras", "openvino": "onnx", "onnxruntime": "onnx", "torch": "torch", "keras": "keras"}
_OURS = ("ours", "for_inference")  # in one worker: the model in tf.function, and with its weights built in
_SAVED_TARGETS = (1.3, 1.3)  # those of a ResNet-50 that is calibrated to a half
_TURN_SECONDS = 0.5
_MOST_SECONDS = 40  # for a peer's first call. Keras takes minutes for a step of a grouped network
_TOLERANCE = 2e-3  # of the norm: a random network magnifies rounding errors a thousandfold


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--saved", nargs=2, metavar=("STOCK", "PRUNED"), help="times the inference of two .keras files instead")
    add("--peers", nargs="*", choices=list(_MODULES)[1:], default=list(_MODULES)[1:])
    add(
        "--isa",
        choices=machine.ISA_LIMITS,
        help="holds all to it, and leaves out ONNX Runtime, which has no such switch",
    )
    add("--threads", type=int, default=machine.cpu_count())
    add("--rounds", type=int, default=5)
    add("--inference-only", action="store_true")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    return options


def entrants(workers: dict[str, Worker], pass_name: str, answers: dict[str, Any]) -> list[str]:
    """Those that have the pass and get it right."""
    names = []
    for name, worker in workers.items():
        if _MODULES.get(name) in (None, "onnx") and pass_name.startswith("step"):
            continue
        try:
            (got,) = worker.ask("result", name, pass_name, limit=None if name in _OURS else _MOST_SECONDS)
        except WorkerError as error:
            if name in _OURS:
                raise
            print(f"{name} is left out of {pass_name}: {error}", file=sys.stderr)
            continue
        want = answers["ours" if name in _OURS else "stock"][list(PASSES).index(pass_name)]
        if not (distance := np.linalg.norm(got - want) / np.linalg.norm(want)) < _TOLERANCE:
            sys.exit(f"in {pass_name}, {name} differs from stock layers by {distance:.1e} of the norm")
        names.append(name)
    return names


def contest(title: str, case: Case, workers: dict[str, Worker], options: argparse.Namespace) -> None:
    ours = workers["ours"]
    ours.load(Job(case, []))
    answers = {name: ours.ask("result", name, "answers") for name in ("stock", "ours")}
    job = Job(case, ours.ask("result", "stock", "steps"))
    for name in list(workers)[1:]:
        workers[name].load(job)
    workers = dict.fromkeys(_OURS, ours) | workers
    for pass_name, target in zip(list(PASSES)[: 2 if options.inference_only else 3], case.targets, strict=False):
        seconds: dict[str, list[float]] = {name: [] for name in entrants(workers, pass_name, answers)}
        for turn in range(options.rounds):
            for name, own in seconds.items():
                peers = [statistics.median(times) for peer, times in seconds.items() if times and peer not in _OURS]
                if name in _OURS or turn == 0 or statistics.median(own) < 1.4 * min(peers):
                    own += workers[name].ask("sample", name, pass_name, _TURN_SECONDS)
        times = {name: statistics.median(own) * 1e3 for name, own in seconds.items()}
        line = f"{title}, {pass_name}: " + ", ".join(f"{name} {time:.1f} ms" for name, time in times.items())
        if peers := [time for name, time in times.items() if name not in _OURS]:
            ratio = min(peers) / times["ours"]
            line += f"; {ratio:.2f}x (target {target}x: {'met' if ratio >= target else 'missed'})"
            line += f", for_inference {min(peers) / times['for_inference']:.2f}x" if "for_inference" in times else ""
        print(line, flush=True)


def main() -> None:
    options = parse()
    machine.confine(options.threads)
    environment = machine.environment(options.threads, options.isa)
    names = ["ours", *(name for name in options.peers if not (options.isa and name == "onnxruntime"))]
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(f"models.in_{_MODULES[name]}", options.threads, environment)))
            for name in names
        }
        versions = {key: value for worker in workers.values() for key, value in worker.ask("versions").items()}
        print(f"\nWhole models in float32 on {options.threads} threads of {machine.name()}: {versions}", flush=True)
        cases = {title: CASES[title] for title in options.only}
        if options.saved:
            cases = {"saved": Case(options.saved[0], None, (1, 1), _SAVED_TARGETS, options.saved[1])}
        for title, case in cases.items():
            contest(title, case, workers, options)


if __name__ == "__main__":
    main()
