"""Builds the core for this machine's GPU, tests it there and benchmarks it. Needs no network."""

import argparse
import json
import shlex
import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import ROOT
from .step import Check, FailedError, Notes, SkippedError, Step
from .steps import STEPS

FORMAT_VERSION = 1
_PROGRAMS = {"pytest": "-x -k edge", "benchmark": "--every-kernel", "resnet50": "--batch 8", "crossover": "--batch 8"}


class Result(NamedTuple):
    verdict: str
    text: str
    seconds: float
    notes: Notes


def parse(arguments: list[str]) -> argparse.Namespace:
    names, folder = [step.name for step in STEPS], ROOT / "build" / "gpu-check"
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=names, default=names, help="only these, and what they need")
    add("--seconds", type=float, default=460, help="for the whole run; default: 460")
    add("--out", type=Path, default=folder / "results", metavar="FOLDER", help="for report.json and log.txt")
    add("--build", type=Path, default=folder, metavar="FOLDER")
    for name, example in _PROGRAMS.items():
        add(f"--{name}", type=shlex.split, default=[], metavar="ARGUMENTS", help=f"as in --{name}='{example}'")
    options = parser.parse_args(arguments)
    if not 0 < options.seconds <= 86_400:
        parser.error(f"--seconds must be above 0 and at most a day, got {options.seconds}")
    for path in (options.out, options.build):
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as problem:
            parser.error(f"cannot make the folder {path}: {problem.strerror}")
    return options


def run(steps: Sequence[Step], wanted: Sequence[str], check: Check, seconds: float) -> dict[str, Result]:
    chosen = set(wanted)
    for step in reversed(steps):
        chosen.update(step.needs if step.name in chosen else ())
    deadline, results = time.monotonic() + seconds, dict[str, Result]()
    waiting = [step for step in steps if step.name in chosen]
    seconds_of_share = seconds / sum(step.share for step in waiting)
    while waiting:
        step = waiting.pop(0)
        if missing := [name for name in step.needs if results[name].verdict != "passed"]:
            result = Result("skipped", f"it needs the step {missing[0]}", 0, Notes())
        else:
            result = _attempt(step, check, deadline - seconds_of_share * sum(later.share for later in waiting))
        results[step.name] = result
        print(f"== {step.name} {result.verdict} in {result.seconds:.0f} s: {result.text}", flush=True)
        _write_report(check.out / "report.json", results)
    return results


def _write_report(path: Path, results: dict[str, Result]) -> None:
    report = {
        "format_version": FORMAT_VERSION,
        "steps": {
            name: {"verdict": own.verdict, "text": own.text, "seconds": own.seconds, "left_out": own.notes.left_out}
            for name, own in results.items()
        },
        "faults": [{"step": name, **fault} for name, own in results.items() for fault in own.notes.faults],
        "measured": {name: own.notes.measured for name, own in results.items() if own.notes.measured},
    }
    path.write_text(json.dumps(report, indent=2) + "\n")


def _attempt(step: Step, check: Check, deadline: float) -> Result:
    start = time.monotonic()
    check.log, check.deadline, check.notes = check.build / f"{step.name}.log", deadline, Notes()
    check.log.write_text("")
    try:
        verdict, text = "passed", step.run(check)
    except SkippedError as reason:
        verdict, text = "skipped", str(reason)
    except FailedError as reason:
        verdict, text = "FAILED", str(reason)
    except Exception:  # a fault in one step must not waste the others' time on the GPU
        verdict, text = "FAILED", traceback.format_exc()
    with (check.out / "log.txt").open("ab") as log:
        log.write(f"== {step.name}\n".encode() + check.log.read_bytes())
    return Result(verdict, text, time.monotonic() - start, check.notes)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    check = Check(options.build.resolve(), options.out.resolve(), {name: vars(options)[name] for name in _PROGRAMS})
    shutil.rmtree(check.tuner_cache, ignore_errors=True)  # so that every candidate is checked and timed
    (check.out / "log.txt").write_text("")
    results = run(STEPS, options.steps, check, options.seconds)
    print(f"\nSummary, with report.json and log.txt in {check.out}:")
    for name, result in results.items():
        headline = result.text.partition("\n")[0]
        print(f"{name:<11} {result.verdict:<7} {result.seconds:4.0f} s  {headline}")
        for line in result.notes.left_out:
            print(f"{'':<11} left out: {line}")
    return int(any(result.verdict == "FAILED" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
