"""Builds the core for this machine's GPU, tests it there and benchmarks it. Needs no network."""

import argparse
import json
import shlex
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import ROOT
from .step import Check, FailedError, SkippedError, Step
from .steps import STEPS


class Result(NamedTuple):
    verdict: str
    text: str
    seconds: float = 0
    left_out: Sequence[str] = ()


def parse(arguments: list[str]) -> argparse.Namespace:
    names, folder = [step.name for step in STEPS], ROOT / "build" / "gpu-check"
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=names, default=names, help="only these, and what they need")
    add("--seconds", type=float, default=460, help="for the whole run; default: 460")
    add("--out", type=Path, default=folder / "results", metavar="FOLDER", help="for the logs and the JSON files")
    add("--build", type=Path, default=folder, metavar="FOLDER")
    add("--pytest", type=shlex.split, default=[], metavar="ARGUMENTS", help="as in --pytest='-x -k edge'")
    add("--benchmark", type=shlex.split, default=[], metavar="ARGUMENTS", help="as in --benchmark=--every-kernel")
    add("--crossover", type=shlex.split, default=[], metavar="ARGUMENTS", help="as in --crossover='--batch 8'")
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
    for step in steps:
        if step.name not in chosen:
            result = Result("skipped", "not asked for")
        elif missing := [name for name in step.needs if results[name].verdict != "passed"]:
            result = Result("skipped", f"it needs the step {missing[0]}")
        elif time.monotonic() >= deadline:
            result = Result("FAILED", "no time was left for it")
        else:
            result = _attempt(step, check, min(deadline, time.monotonic() + step.share * seconds))
        results[step.name] = result
        print(f"== {step.name} {result.verdict} in {result.seconds:.0f} s: {result.text}", flush=True)
        summary = {name: own._asdict() for name, own in results.items()}
        (check.out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    return results


def _attempt(step: Step, check: Check, deadline: float) -> Result:
    start = time.monotonic()
    check.log, check.deadline, check.left_out = check.build / f"{step.name}.log", deadline, []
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
    return Result(verdict, text, time.monotonic() - start, check.left_out)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    check = Check(options.build.resolve(), options.out.resolve(), options.pytest, options.benchmark, options.crossover)
    (check.out / "log.txt").write_text("")
    results = run(STEPS, options.steps, check, options.seconds)
    print(f"\nSummary, with the logs in {check.out}:")
    for name, result in results.items():
        headline = result.text.partition("\n")[0]
        print(f"{name:<11} {result.verdict:<7} {result.seconds:4.0f} s  {headline}")
        for line in result.left_out:
            print(f"{'':<11} left out: {line}")
    return int(any(result.verdict == "FAILED" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
