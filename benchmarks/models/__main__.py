"""Times whole networks on our kernels beside the stock ones in each peer, after checking every result."""

import argparse
import statistics
import sys
from contextlib import ExitStack, closing
from functools import cache

import numpy as np

from .. import machine
from ..problem import Array
from ..worker import Worker, WorkerError
from .case import CASES, PASSES, Case, Job, answer_to

# For each way to run ours, the contenders that share its worker: the compiled file in ONNX Runtime, and the model
# after `sparsify(fuse=True)`, in tf.function and with its weights built in, or in PyTorch.
_OURS = {"onnx": ("ours",), "keras": ("ours in keras", "ours for_inference"), "torch": ("ours in torch",)}
_PEERS = {"openvino": "onnx", "onnxruntime": "onnx", "torch": "torch", "keras": "keras"}  # and their modules
# In the worker of each of ours, the contender that gives the stock network's answer.
_JUDGES = {"ours in keras": "keras", "ours": "onnxruntime", "ours in torch": "stock in torch"}
_TRAINERS = ("ours in keras", "torch", "keras")
_MOST_SECONDS = 40  # for a peer's first call. Keras takes minutes for a step of a grouped network
_TOLERANCE = 2e-3  # of the norm: a random network magnifies rounding errors a thousandfold
# Ours against the unfused quantised file, and a peer against the float32 network.
_INT8_TOLERANCE, _INT8_PEER_TOLERANCE = 0.05, 0.5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--ours", nargs="+", choices=_OURS, default=["onnx"], help="the compiled ONNX file, or a fused model")
    add("--saved", nargs=2, metavar=("STOCK", "PRUNED"), help="times the inference of two .keras files instead")
    add("--peers", nargs="*", choices=_PEERS, help="OpenVINO and ONNX Runtime, or all beside the Keras model")
    add("--batches", nargs="+", type=int, choices=sorted({*PASSES.values()}), default=PASSES.values())
    add(
        "--isa",
        choices=machine.ISA_LIMITS,
        help="holds all to it, and leaves out ONNX Runtime, which has no such switch",
    )
    add("--threads", type=int, default=machine.cpu_count())
    add("--rounds", type=int, default=5)
    add("--turn", type=float, default=0.5, metavar="SECONDS", help="for each contender in each round")
    add("--inference-only", action="store_true")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1 or options.turn <= 0:
        parser.error("--threads and --rounds must be 1 or more, and --turn above 0")
    options.ours = ["keras"] if options.saved else list(dict.fromkeys(options.ours))
    if options.peers is None:
        options.peers = [name for name, module in _PEERS.items() if module == "onnx" or "keras" in options.ours]
    return options


def entrants(workers: dict[str, Worker], case: Case, pass_name: str) -> list[str]:
    """Those that have the pass and get it right."""
    is_step = pass_name.startswith("step")

    @cache
    def answer(name: str) -> Array:
        """Ours has its own, since it is pruned. The peers share that of the stock network."""
        if name in _PEERS:
            return answer("stock")
        first = next(own for own in _JUDGES if own in workers)
        worker, judge = workers.get(name) or workers[first], _JUDGES[first]
        return np.asarray(worker.ask("result", judge if name == "stock" else name, answer_to(pass_name))[0])

    names = []
    for name, worker in workers.items():
        if is_step and name not in _TRAINERS:
            continue
        want = answer(name)  # first, since a step changes the weights
        try:
            (got,) = worker.ask("result", name, pass_name, limit=_MOST_SECONDS if name in _PEERS else None)
        except WorkerError as error:
            if name not in _PEERS:
                raise
            print(f"{name} is left out of {pass_name}: {error}", file=sys.stderr)
            continue
        tolerance = (_INT8_PEER_TOLERANCE if name in _PEERS else _INT8_TOLERANCE) if case.int8 else _TOLERANCE
        if not (distance := np.linalg.norm(got - want) / np.linalg.norm(want)) < tolerance:
            sys.exit(f"in {pass_name}, {name} differs from stock layers by {distance:.1e} of the norm")
        names.append(name)
    return names


def race(workers: dict[str, Worker], case: Case, pass_name: str, options: argparse.Namespace) -> dict[str, float]:
    """Each one's median milliseconds. A peer that is far behind another gets only one turn."""
    seconds: dict[str, list[float]] = {name: [] for name in entrants(workers, case, pass_name)}
    for turn in range(options.rounds):
        for name, own in seconds.items():
            peers = [statistics.median(times) for peer, times in seconds.items() if times and peer in _PEERS]
            if name not in _PEERS or turn == 0 or statistics.median(own) < 1.4 * min(peers):
                own += workers[name].ask("sample", name, pass_name, options.turn)
    return {name: statistics.median(own) * 1e3 for name, own in seconds.items()}


def contest(title: str, case: Case, workers: dict[str, Worker], options: argparse.Namespace) -> None:
    if case.int8:  # which only ONNX has
        workers = {name: own for name, own in workers.items() if name == "ours" or _PEERS.get(name) == "onnx"}
        if "ours" not in workers:
            return
    for worker in workers.values():
        worker.load(Job(case))
    if case.saved:
        job = Job(case, workers["ours in keras"].ask("result", "keras", "steps"))
        for name in workers.keys() & _PEERS.keys():
            workers[name].load(job)
    trains = case.trains and "keras" in options.ours and not options.inference_only
    for pass_name, batch in PASSES.items():
        if batch in options.batches and (trains or not pass_name.startswith("step")):
            times = race(workers, case, pass_name, options)
            line = f"{title}, {pass_name}: " + ", ".join(f"{name} {time:.1f} ms" for name, time in times.items())
            if peers := [time for name, time in times.items() if name in _PEERS]:
                ratios = (f"{name} {min(peers) / time:.2f}x" for name, time in times.items() if name not in _PEERS)
                line += f"; against the best peer, {', '.join(ratios)}"
            print(line, flush=True)


def main() -> None:
    options = parse()
    machine.confine(options.threads)
    environment = machine.environment(options.threads, options.isa)
    with ExitStack() as stack:

        def start(module: str) -> Worker:
            return stack.enter_context(closing(Worker(f"models.in_{module}", options.threads, environment)))

        workers: dict[str, Worker] = {}
        for module in options.ours:
            workers |= dict.fromkeys(_OURS[module], start(module))
        workers |= {name: start(_PEERS[name]) for name in options.peers if not (options.isa and name == "onnxruntime")}
        versions = {key: value for worker in workers.values() for key, value in worker.ask("versions").items()}
        print(f"\nWhole models on {options.threads} threads of {machine.name()}: {versions}", flush=True)
        cases = {title: CASES[title] for title in options.only}
        if options.saved:
            cases = {"saved": Case(options.saved[0], saved=options.saved[1])}
        for title, case in cases.items():
            contest(title, case, workers, options)


if __name__ == "__main__":
    main()
