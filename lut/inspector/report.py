"""The inspector's findings as terminal tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_MOST_LISTED = 12
_PAGE_ROWS = 500


def _show(*parts: Any) -> None:
    # Names come from users' files, so nothing is read as markup. A pipe gets whole lines.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    with console.capture() as captured:
        console.print(*parts)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_rows(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table, rows = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(headings), pad_edge=False), list(rows)
    for index, heading in enumerate(headings):
        is_number = all(isinstance(row[index], int) or str(row[index]).endswith("%") for row in rows)
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    _show(table)


def ranges(numbers: Sequence[int | None], most: int | None = None) -> str:
    """Such as "0-3, 7", in the given order.

    >>> ranges([None, 0, 1, 2, 7]), ranges([])
    ('none, 0-2, 7', 'none')
    """
    runs: list[list[Any]] = []
    for number in numbers:
        if runs and number is not None and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = ["none" if first is None else str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return (
        ", ".join(texts[:most]) + (f", ... ({len(numbers):,} in all)" if most and len(texts) > most else "") or "none"
    )


def _size(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _section(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}")
    show_rows(headings, rows)


def show_summary(facts: dict[str, Any]) -> None:
    sizes = [f"{size['count']:,} of {size['inputs']}x{size['outputs']}" for size in facts["block_sizes"]]
    unconnected = [ranges(facts[f"unconnected_{side}"], _MOST_LISTED) for side in ("inputs", "outputs")]
    overview = {
        "channels": f"{facts['in_channels']} -> {facts['out_channels']}",
        "blocks": ", ".join(sizes[:_MOST_LISTED])
        + (f", ... ({facts['blocks']:,} in all)" if len(sizes) > _MOST_LISTED else ""),
        "density": f"{facts['density']:.3g}",
        "overlap": f"{facts['shared_inputs']} inputs and {facts['shared_outputs']} outputs are in several blocks",
        "unconnected": f"inputs: {unconnected[0]}; outputs: {unconnected[1]}",
        "image": f"{_size(facts['input_size'])} -> {_size(facts['output_size'])}, filter {_size(facts['filter_size'])}",
        "weights": f"{facts['weights']:,} (dense: {facts['dense_weights']:,})",
        "FLOPs an image": f"{facts['flops']:,} (dense: {facts['dense_flops']:,})",
    }
    show_rows(["", ""], overview.items())
    passes = facts["passes"].items()
    fractions = ("useful_channel_lanes", "useful_position_lanes", "load_balance")
    _section(
        "Work",
        ["pass", "items", "tiles", "phases", "tile", "samples", "channel lanes", "position lanes", "balance"],
        (
            [
                name,
                work["items"],
                work["tiles"],
                work["phases"],
                _size(work["tile_shape"]),
                work["tile_samples"],
                *(f"{work[key]:.0%}" for key in fractions),
            ]
            for name, work in passes
        ),
    )
    _section(
        "BSR matrices, for the tensor cores",
        ["pass", "order", "block rows", "groups", "8x8 blocks", "fill"],
        (
            [*(matrix[key] for key in ("pass", "order", "block_rows", "groups", "blocks")), f"{matrix['fill']:.0%}"]
            for matrix in facts["bsr"]
        ),
    )
    devices = {"CPU, float32": "cpu_kernel", "H100, float16": "gpu_kernel"}
    kernels = [
        (device, work[key] or "unknown: the core is not built") for device, key in devices.items() for _, work in passes
    ]
    _section("Kernels, channels last", ["device", "choice"], kernels)
    _section(
        "On a GPU",
        ["blocks", "go to"],
        ((ranges(route["blocks"], _MOST_LISTED), route["reason"]) for route in facts["gpu_routes"]),
    )
    _section("Tables", ["table", "rows", "bytes"], ((name, *size.values()) for name, size in facts["tables"].items()))
    magic = {
        (row["divisor"], row["multiplier"], row["shift"]): None for rows in facts["magic"].values() for row in rows
    }
    _section("Magic division", ["divisor", "multiplier", "shift"], sorted(magic))
    _section(
        "16-bit fields",
        ["field", "largest", "headroom"],
        ((row["field"], row["largest"], row["limit"] - row["largest"]) for row in facts["headroom"]),
    )
    print("\nAdvice", *(f"- {line}" for line in facts["advice"] or ["None."]), sep="\n")


def show_int8_layers(layers: dict[str, dict[str, Any]]) -> None:
    show_rows(
        ["int8 layer", "channels", "taps", "blocks", "density", "blocks of an output", "unread quads"],
        (
            [
                name,
                f"{facts['in_channels']} -> {facts['out_channels']}",
                facts["taps"],
                facts["blocks"],
                f"{facts['density']:.0%}",
                f"{facts['fewest_of_an_output']} to {facts['most_of_an_output']}",
                facts["unread_quads"],
            ]
            for name, facts in layers.items()
        ),
    )


def show_model(layers: dict[str, dict[str, Any]], reach: float | None) -> None:
    show_rows(
        ["layer", "channels", "image", "blocks", "density", "weights", "FLOPs", "channel lanes", "advice"],
        (
            [
                name,
                f"{facts['in_channels']} -> {facts['out_channels']}",
                _size(facts["input_size"]),
                facts["blocks"],
                f"{facts['density']:.0%}",
                facts["weights"],
                facts["flops"],
                f"{facts['passes']['fprop']['useful_channel_lanes']:.0%}",
                len(facts["advice"]),
            ]
            for name, facts in layers.items()
        ),
    )
    if reach is None:
        verdict = "cannot be told, as a layer in between hides how it mixes channels"
    else:
        verdict = (
            "every input reaches every output"
            if reach == 1
            else f"NOT every input reaches every output: {reach:.1%} of the pairs do"
        )
    print(
        f"\nFrom the first block-sparse layer to the last: {verdict}.",
        "Choose a layer with --layer for its details and advice.",
        sep="\n",
    )


def show_work_item(item: dict[str, Any]) -> None:
    results = "reads the gradient of" if item["pass"] == "updat" else "writes"
    rows = [
        ("blocks", ranges(item["blocks"])),
        (f"{results} channels", ranges(item["result_channels"])),
        ("reads channels", ranges(item["source_channels"])),
        ("samples at a time", str(item["samples"])),
    ]
    for name, axis in zip(("depth", "height", "width")[-len(item["axes"]) :], item["axes"], strict=True):
        rows += [(f"{name}: {results}", ranges(axis["results"])), (f"{name}: reads", ranges(axis["sources"]))]
        rows += [(f"  through tap {tap}", ranges(sources)) for tap, sources in axis["taps"].items()]
    show_rows(["", ""], rows)


def show_block_row(found: dict[str, Any]) -> None:
    rows = [("group", str(found["group"])), ("result channels", ranges(found["result_channels"]))]
    rows += [(f"block column {block['column']}", ranges(block["source_channels"])) for block in found["blocks"]]
    show_rows(["", ""], rows)


def show_records(records: list[dict[str, Any]]) -> None:
    """In pages, so that a long table starts at once."""
    for start in range(0, len(records), _PAGE_ROWS):
        show_rows(list(records[0]), (list(record.values()) for record in records[start : start + _PAGE_ROWS]))
