"""`blocksparse-lut`. It exits with 1 if a check or a run finds a fault, and with 2 for bad input."""

import argparse
import json
import os
import signal
import sys
from typing import Any

from ..plan import Plan
from . import quads, report
from .arguments import parse, source_of
from .bsr import block_row
from .plots import VIEWS, plot
from .replay import check
from .running import run
from .sources import Source
from .summaries import summary
from .tables import read_tables, rows_in, work_item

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


def _require_one(source: Source) -> None:
    if len(names := [*source.plans, *source.int8]) > 1:
        raise ValueError(f"choose one of the model's layers with --layer: {', '.join(names)}")


def _only_plan(source: Source) -> Plan:
    _require_one(source)
    _require_plans(source)
    return next(iter(source.plans.values()))


def _require_plans(source: Source) -> None:
    if not source.plans:
        raise ValueError("an int8 layer has tables but no plan: use summary, check, or table with --name")


def _summary(source: Source, options: argparse.Namespace) -> bool:
    layers = {name: summary(plan, options.batch) for name, plan in source.plans.items()}
    int8 = {name: quads.summary(blocks) for name, blocks in source.int8.items()}
    if options.json:
        whole = {"layers": layers, "reach": source.reach, **({"int8_layers": int8} if int8 else {})}
        _print_json(**(whole if source.is_model else next(iter((layers | int8).values()))))
        return True
    if int8:
        report.show_int8_layers(int8)
    if layers:
        report.show_model(layers, source.reach) if source.is_model else report.show_summary(*layers.values())
    return True


def _table(source: Source, options: argparse.Namespace) -> bool:
    _require_one(source)
    if options.item is not None:
        item = work_item(_only_plan(source), options.pass_name, options.item, options.tile, options.phase)
        _print_json(**item) if options.json else report.show_work_item(item)
        return True
    if options.block_row is not None:
        found = block_row(_only_plan(source), options.pass_name, options.block_row, options.order)
        _print_json(**found) if options.json else report.show_block_row(found)
        return True
    tables = next(iter(source.int8.values())).tables() if source.int8 else read_tables(_only_plan(source))
    rows: list[dict[str, Any]] = [{"table": name, "rows": len(words)} for name, words in tables.items()][options.rows]
    if options.name is not None:
        rows = rows_in(tables, options.name, options.rows)
    if not rows:
        raise ValueError(f"--rows selects none of the {len(tables.get(options.name, tables))} rows")
    _print_json(rows=rows) if options.json else report.show_records(rows)
    return True


def _check(source: Source, options: argparse.Namespace) -> bool:
    faults = {name: check(plan) for name, plan in source.plans.items()}
    faults |= {name: quads.faults(blocks) for name, blocks in source.int8.items()}
    if options.json:
        _print_json(faults=[{"plan": name, **fault._asdict()} for name, found in faults.items() for fault in found])
    else:
        right = "each pass does every product exactly once; every index is in range; every magic constant is exact"
        for name, found in faults.items():
            for line in [*map(str, found)] or [
                "every block is in range and in order" if name in source.int8 else right
            ]:
                print(f"{name}: {line}")
    return not any(faults.values())


def _plot(source: Source, options: argparse.Namespace) -> bool:
    if options.output.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"-o must end in .png or .svg, got {options.output}")
    plot(_only_plan(source), tuple(options.view or VIEWS), options.pass_name, options.tile).savefig(options.output)
    return True


def _run(source: Source, options: argparse.Namespace) -> bool:
    _require_plans(source)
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
