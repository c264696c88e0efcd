"""`blocksparse-lut`. It exits with 1 if a check or a run finds a fault, and with 2 for bad input."""

import argparse
import json
import os
import signal
import sys
from typing import Any

from ..plan import Plan
from . import report
from .arguments import parse, source_of
from .bsr import block_row
from .plots import VIEWS, plot
from .replay import check
from .running import run
from .sources import Source
from .summaries import summary
from .tables import read_tables, table, work_item

_JSON_VERSION = 1


def main(arguments: list[str] | None = None) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly when `head` has had enough
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        options = parse(arguments)
        commands = {"summary": _summary, "table": _table, "check": _check, "plot": _plot, "run": _run}
        return int(not commands[options.command](source_of(options), options))
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as problem:
        print("blocksparse-lut:", *(str(problem) or "out of memory").splitlines(), file=sys.stderr)
        return 2


def _print_json(**findings: Any) -> None:
    print(json.dumps({"version": _JSON_VERSION, **findings}, indent=1))


def _only_plan(source: Source) -> Plan:
    if len(source.plans) > 1:
        raise ValueError(f"choose one of the model's layers with --layer: {', '.join(source.plans)}")
    return next(iter(source.plans.values()))


def _summary(source: Source, options: argparse.Namespace) -> bool:
    layers = {name: summary(plan, options.batch) for name, plan in source.plans.items()}
    if options.json:
        _print_json(**({"layers": layers, "reach": source.reach} if source.is_model else next(iter(layers.values()))))
    elif source.is_model:
        report.show_model(layers, source.reach)
    else:
        report.show_summary(*layers.values())
    return True


def _table(source: Source, options: argparse.Namespace) -> bool:
    plan = _only_plan(source)
    if options.item is not None:
        item = work_item(plan, options.pass_name, options.item, options.tile, options.phase)
        _print_json(**item) if options.json else report.show_work_item(item)
        return True
    if options.block_row is not None:
        found = block_row(plan, options.pass_name, options.block_row, options.order)
        _print_json(**found) if options.json else report.show_block_row(found)
        return True
    tables = read_tables(plan)
    rows: list[dict[str, Any]] = [{"table": name, "rows": len(words)} for name, words in tables.items()][options.rows]
    if options.name is not None:
        rows = table(plan, options.name, options.rows)
    if not rows:
        raise ValueError(f"--rows selects none of the {len(tables.get(options.name, tables))} rows")
    _print_json(rows=rows) if options.json else report.show_records(rows)
    return True


def _check(source: Source, options: argparse.Namespace) -> bool:
    faults = {name: check(plan) for name, plan in source.plans.items()}
    if options.json:
        _print_json(faults=[{"plan": name, **fault._asdict()} for name, found in faults.items() for fault in found])
    else:
        right = "each pass does every product exactly once; every index is in range; every magic constant is exact"
        print(
            *(f"{name}: {line}" for name, found in faults.items() for line in [*map(str, found)] or [right]), sep="\n"
        )
    return not any(faults.values())


def _plot(source: Source, options: argparse.Namespace) -> bool:
    if options.output.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"-o must end in .png or .svg, got {options.output}")
    plot(_only_plan(source), tuple(options.view or VIEWS), options.pass_name, options.tile).savefig(options.output)
    return True


def _run(source: Source, options: argparse.Namespace) -> bool:
    rows = [
        {"plan": name, **row}
        for name, plan in source.plans.items()
        for row in run(plan, options.device, options.batch, options.dtype)
    ]
    if options.json:
        _print_json(passes=rows)
    else:
        report.show_rows(
            ["plan", "pass", "error", "", "ms", "GFLOP/s"],
            (
                [
                    r["plan"],
                    r["pass"],
                    f"{r['error']:.1e}",
                    "ok" if r["is_right"] else "WRONG",
                    f"{r['seconds'] * 1e3:.3f}",
                    f"{r['gflops']:.3g}",
                ]
                for r in rows
            ),
        )
    return all(row["is_right"] for row in rows)
