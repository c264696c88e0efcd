"""Rewrites a model for our kernels, with the same results."""

import argparse
from dataclasses import asdict
from pathlib import Path

from ._common import Outcome, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="an ONNX file")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the compiled file")
    add("--exclude", nargs="+", action="extend", metavar="LAYER", help="layers to leave to the runtime")
    add("--force", action="store_true", help="converts every layer that can be, even where that looks slower")


def run(options: argparse.Namespace) -> Outcome:
    from .. import onnx

    has_weights_beside = check_output(options.output, options.model)
    compiled, report = onnx.compile(
        options.model, exclude=options.exclude, force=options.force, verbose=False, return_report=True
    )
    onnx.save(compiled, options.output, external_data=has_weights_beside)
    facts = {"output": str(options.output), "converted": report.converted, **asdict(report)}
    return Outcome(f"{report}\nSaved {options.output}", facts)
