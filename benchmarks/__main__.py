"""Times the block-sparse Keras layers beside stock convolutions in TensorFlow and PyTorch, after checking each."""

import argparse
import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from . import contest, machine, plans, report
from .answer import TOLERANCES, WrongResultError
from .layers import SUITES, Layer
from .problem import PASS_COUNTS, Problem
from .worker import FRAMEWORKS, OURS, Worker, WorkerError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[Layer]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--suite",
        choices=SUITES,
        default="main",
        help="main: typical sparse layers; other: awkward shapes; dense: one full block against Keras's dense layer; "
        "density: time against density, beside the dense convolutions",
    )
    add("--layers", nargs="+", metavar="NAME", help="only these layers of the suite, separated by spaces or commas")
    add("--batch", type=_positive, default=8, help="default: 8")
    add("--channels-first", action="store_true")
    add("--dtype", choices=TOLERANCES, default="float32", help="the 16-bit types mean Keras's mixed policies")
    add("--threads", type=_positive, default=machine.cpu_count(), help="default: one for each CPU")
    add("--isa", choices=machine.ISA_LIMITS, help="hold our kernels, the peers and the peak to this instruction set")
    add("--forward-only", action="store_true")
    add("--only-ours", action="store_true", help="leave out the peers and the plans; needs no PyTorch")
    add("--xla", action="store_true", help="the only peer is our layer under XLA, so the ratio is what XLA costs")
    add("--rounds", type=_positive, default=5, help="turns that each contender gets; default: 5")
    add("--all-peers", action="store_true", help="print every peer's time, not only the best")
    add("--json", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE", help="a .png, .svg or .pdf file")
    options = parser.parse_args(arguments)
    options.only_ours |= options.xla

    if options.threads > machine.cpu_count():
        parser.error(f"--threads {options.threads} is more than the {machine.cpu_count()} CPUs available")
    if options.isa and not machine.IS_X86:
        parser.error(f"--isa {options.isa} needs an x86 processor")
    # Better to refuse now than after minutes of timing.
    for path in (options.json, options.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: expected a file in a folder that exists")
    if options.chart and options.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--chart must end in .png, .svg or .pdf, got {options.chart}")
    layers = {layer.name: layer for layer in SUITES[options.suite]()}
    names = ",".join(options.layers or layers).split(",")
    if unknown := [name for name in names if name not in layers]:
        parser.error(f"the suite {options.suite} has no layer {unknown[0]!r}; it has {', '.join(layers)}")
    return options, [layers[name] for name in dict.fromkeys(names)]


def _describe(options: argparse.Namespace) -> str:
    layout = "channels first" if options.channels_first else "channels last"
    held = f", held to {options.isa}" if options.isa else ""
    return f"{machine.name()}, threads: {options.threads}{held}\nBatch {options.batch}, {options.dtype}, {layout}"


def run(options: argparse.Namespace, layers: list[Layer]) -> None:
    machine.confine(options.threads)
    peak = machine.fma_peak(options.threads, options.isa)
    print(f"{_describe(options)}\nMeasured float32 FMA peak: {peak:.0f} GFLOP/s", flush=True)
    frameworks = [OURS] if options.only_ours else [OURS, "keras"] if options.suite == "dense" else FRAMEWORKS
    passes = ["forward"] if options.forward_only else list(PASS_COUNTS)
    environment = machine.environment(options.threads, options.isa)

    outcomes, load = [], machine.OtherLoad()
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(name, options.threads, environment))) for name in frameworks]
        versions = {name: version for worker in workers for name, version in worker.ask("versions").items()}
        print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
        print(report.HEADER, flush=True)
        for layer in layers:
            problem = Problem(layer, options.batch, options.dtype, options.channels_first)
            try:
                outcomes += contest.hold(
                    problem, workers, passes, options.rounds, options.suite == "density", options.xla
                )
            except (WorkerError, WrongResultError) as error:
                sys.exit(f"Our layer failed on {layer.name}: {error}")
            for outcome in outcomes[-len(passes) :]:
                peers = sorted(outcome.peers, key=lambda peer: peer.seconds) if options.all_peers else []
                print(report.row(outcome, peak), *map(report.peer_row, peers), sep="\n", flush=True)

    other_cpus = load.cpus()
    if other_cpus > 0.1:
        print(f"\nWarning: other programs kept {other_cpus:.1f} CPUs busy during this run, which distorts the figures.")

    costs = plans.measure() if options.suite == "main" and not options.only_ours else []
    mean_lines = [report.mean_line(name, mean, peak) for name, mean in report.means(outcomes).items()]
    for section in (report.failures(outcomes), mean_lines, [report.plan_line(cost) for cost in costs]):
        if section:
            print("", *section, sep="\n")

    if options.json:
        recorded = ("suite", "batch", "dtype", "channels_first", "threads", "isa", "rounds")
        setting = {name: getattr(options, name) for name in recorded}
        setting |= {"processor": machine.name(), "peak_gflops": peak, "other_cpus": other_cpus, "versions": versions}
        options.json.write_text(json.dumps(report.document(setting, outcomes, costs), indent=2) + "\n")
    if options.chart:
        from . import chart  # only a chart needs matplotlib

        chart.save(outcomes, options.chart, _describe(options), against_density=options.suite == "density")


if __name__ == "__main__":
    try:
        run(*parse(sys.argv[1:]))
    except WorkerError as error:
        sys.exit(f"Cannot start: {error}")
