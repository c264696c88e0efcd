"""The `blocksparse` command. Each subcommand is a module with `add_arguments` and `run`, whose docstring is its help.

It exits with 1 if a check finds a fault, and with 2 for bad input. Subcommands import ONNX only when they run, so that
help is quick and a missing extra gets a plain message.
"""

import argparse
import json
import sys
from typing import NoReturn

from .._extras import naming_extras
from . import _bench, _compile, _compress

_SUBCOMMANDS = {"compile": _compile, "compress": _compress, "bench": _bench}
_JSON_VERSION = 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `{self.prog} --help`")


def main(arguments: list[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
        with naming_extras():
            outcome = _SUBCOMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as problem:  # ONNX Runtime's errors have no other base in common
        print("blocksparse:", *_cause(problem).split(), file=sys.stderr)
        return 2
    print(json.dumps({"version": _JSON_VERSION, **outcome.facts}, indent=1) if options.json else outcome.text)
    if outcome.fault:
        print("blocksparse:", outcome.fault, file=sys.stderr)
    return int(bool(outcome.fault))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="blocksparse", description="Makes ONNX models faster in ONNX Runtime, on the CPU.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="prints JSON in place of text")
    return parser


def _cause(problem: Exception) -> str:
    if isinstance(problem, OSError) and problem.filename:
        return f"{problem.filename}: {problem.strerror}"
    return str(problem) or type(problem).__name__
