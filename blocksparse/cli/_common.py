"""What the subcommands share."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    text: str
    facts: dict[str, Any]  # for --json
    fault: str = ""  # what a check has found


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {text!r}")
    return int(text)


def check_output(output: Path, model: Path) -> bool:
    """Refuses, before any long work, a file that cannot or must not be written.

    Returns whether the model has its weights in other files, so that the output should too.
    """
    from ..onnx._files import load, weight_files, weights_path

    beside = [model.parent / name for name in weight_files(load(model, weights=False))]
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"the output must be a file in a folder that exists, got {output}")
    if not os.access(output.parent, os.W_OK):
        raise ValueError(f"the output cannot be written, since the folder {output.parent} is read-only")
    for written in filter(Path.exists, (output, weights_path(output))):
        if any(own.exists() and written.samefile(own) for own in (model, *beside)):
            raise ValueError(f"the output would overwrite {written}, which is part of the input: choose another name")
    return bool(beside)
