"""Pictures of a plan. Matplotlib is imported on first use, since that takes most of a second."""

import math
from typing import Any

import numpy as np

from ..._extras import naming_extras
from ..plan import Plan
from .tables import IMAGE_PREFIX, read_columns, tile_counts, work_item

VIEWS = ("map", "walk", "footprint")

_MOST_PIXELS = 512  # along an edge of the matrix; past that a pixel stands for several channels
_MOST_OUTLINED_CHANNELS = 160
_MOST_WALKED_TILES = 1024
_BLUE, _ORANGE, _GREY = "#2f6db5", "#e07b1a", "#c8c8c8"


def plot(plan: Plan, views: tuple[str, ...] = VIEWS, pass_name: str = "fprop", tile: int = 0) -> Any:
    """A Matplotlib figure of the connectivity, the z-order walk over the tiles, and one tile's footprint.

    Of a 3-D image, the last two show the height and the width.
    """
    if not views or not set(views) <= set(VIEWS):
        raise ValueError(f"views must be among {', '.join(VIEWS)}, got {views!r}")
    item = work_item(plan, pass_name, tile=tile)
    with naming_extras():
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.4 * len(views), 5), dpi=130, layout="constrained")
    for view, axes in zip(views, figure.subplots(1, len(views), squeeze=False)[0], strict=True):
        {"map": _draw_map, "walk": _draw_walk, "footprint": _draw_footprint}[view](axes, plan, item)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return figure


def _draw_map(axes: Any, plan: Plan, _: Any) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.patches import Patch

    channel_map = plan.channel_map
    sizes = np.array([channel_map.in_channels, channel_map.out_channels])
    scale = -(-sizes // _MOST_PIXELS)
    shape = -(-sizes // scale)
    inputs, outputs = channel_map.pair_channels()
    pairs, counts = np.unique(inputs * sizes[1] + outputs, return_counts=True)
    pixels = pairs // sizes[1] // scale[0] * shape[1] + pairs % sizes[1] // scale[1]
    filled, shared = (
        np.bincount(pixels, weights, shape.prod()).reshape(shape) / scale.prod() for weights in (None, counts > 1)
    )
    extent = (-0.5, shape[1] * scale[1] - 0.5, shape[0] * scale[0] - 0.5, -0.5)
    for fraction, colour in ((filled, _BLUE), (shared, _ORANGE)):
        shades = LinearSegmentedColormap.from_list("", ["white", colour])
        # Even a pixel that is nearly empty must show.
        axes.imshow(
            np.ma.masked_equal(fraction, 0),
            shades,
            vmin=-0.7,
            vmax=1,
            extent=extent,
            aspect="auto",
            interpolation="none",
        )
    if sizes.max() <= _MOST_OUTLINED_CHANNELS:
        edges = [edge for block in channel_map.blocks for edge in _outlines(*block)]
        axes.add_collection(LineCollection(edges, colors="#10253f", linewidths=0.7))
    keys = [Patch(color=_BLUE, label="in one block"), Patch(color=_ORANGE, label="in several")]
    axes.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, -0.11), ncols=2, frameon=False)
    title = f"{len(channel_map):,} blocks, density {channel_map.density:.3g}"
    axes.set(
        title=title,
        xlabel="output channel",
        ylabel="input channel",
        xlim=(-0.5, sizes[1] - 0.5),
        ylim=(sizes[0] - 0.5, -0.5),
    )


def _outlines(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> list[list[tuple[float, float]]]:
    def stretches(channels: tuple[int, ...]) -> list[tuple[float, float]]:
        ordered = np.sort(channels)
        return [(run[0] - 0.5, run[-1] + 0.5) for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)]

    return [
        [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        for top, bottom in stretches(inputs)
        for left, right in stretches(outputs)
    ]


def _draw_walk(axes: Any, plan: Plan, item: dict[str, Any]) -> None:
    tables, prefix = read_columns(plan), IMAGE_PREFIX[item["pass"]]
    image, tiles = tables[f"{prefix}_axes"], tables[f"{prefix}_tiles"]["tile"]
    depth, *corners = np.unravel_index(tiles, tile_counts(image))
    in_slice = np.flatnonzero(depth == depth[item["tile"]])
    start = np.searchsorted(in_slice, item["tile"]) // _MOST_WALKED_TILES * _MOST_WALKED_TILES
    rows = in_slice[start : start + _MOST_WALKED_TILES]
    spans, sizes = (image["tile_length"] * image["result_step"])[1:, None], image["result_size"][1:, None]
    first = np.array(corners)[:, rows] * spans - 0.5
    end = np.minimum(first + spans, sizes - 0.5)
    colours = np.where(rows == item["tile"], "#f8d9b8", "#eef3fa")
    axes.bar(
        first[1],
        (end - first)[0],
        (end - first)[1],
        first[0],
        align="edge",
        color=colours,
        edgecolor=_GREY,
        linewidth=0.6,
    )
    y, x = (first + end) / 2
    axes.plot(x, y, color=_BLUE, linewidth=1.2 if len(rows) < 300 else 0.7)
    for row, *centre in zip(rows if len(rows) <= 64 else (), x, y, strict=False):
        axes.annotate(
            str(row),
            centre,
            ha="center",
            va="center",
            fontsize=8,
            bbox={"boxstyle": "round,pad=0.15", "color": "white"},
        )
    shown = f"{len(rows):,} of " if len(rows) < len(tiles) else ""
    axes.set(
        title=f"{item['pass']}: the walk over {shown}{len(tiles):,} tiles", xlabel="result column", ylabel="result row"
    )
    axes.set(xlim=(first[1].min(), end[1].max()), ylim=(end[0].max(), first[0].min()))


def _draw_footprint(axes: Any, plan: Plan, item: dict[str, Any]) -> None:
    """The tables say "none" for padding, so where that lies comes from the geometry."""
    reads, inside = [], []
    for axis, found in zip(
        plan.geometry.axes[1:], [{"results": [0], "taps": {0: []}}, *item["axes"]][-2:], strict=True
    ):
        results, shifts = (
            np.array(found["results"])[:, None],
            np.array(list(found["taps"]), np.int64) * axis.dilation - axis.pad_before,
        )
        backward = item["pass"] == "bprop"
        reads.append(np.unique((results - shifts) // axis.stride if backward else results * axis.stride + shifts))
        inside.append((reads[-1] >= 0) & (reads[-1] < (axis.output_size if backward else axis.input_size)))
    y, x = np.meshgrid(*reads, indexing="ij")
    is_real = np.outer(*inside)
    for chosen, colour, label in ((is_real, _BLUE, "read"), (~is_real, _GREY, "padding")):
        count = int(chosen.sum())
        side = min(220 / max([1, *(np.ptp(read) + 1 for read in reads if read.size)]), 30)
        axes.scatter(
            x[chosen], y[chosen], max(side, 1.5) ** 2, colour, marker="s", linewidths=0, label=f"{label}: {count:,}"
        )
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.11), ncols=2, frameon=False)
    result_count = math.prod(len(axis["results"]) for axis in item["axes"][-2:])
    axes.set(
        title=f"The sources of tile {item['tile']}'s {result_count} results",
        xlabel="source column",
        ylabel="source row",
    )
    axes.set_aspect("equal", adjustable="datalim")
    axes.invert_yaxis()
