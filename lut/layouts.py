"""The row format of every table. src/core/tables.h mirrors it, and docs/internals/plan.md explains it.

Saved models hold these tables. A number is never reused and a row never changes: add a table instead. Number 7 is
the checksum, which packing.py writes.
"""

from .packing import Layout

_GRID = ("first_result", "first_link", "link_count", "feed_count", ("result_count", "lanes"))
_LINKS = ("block", "first_feed", "first_place")
_GROUPS = ("first_row", "row_count", "first_column", "column_count")
_AXES = ("result_size", "source_size", "filter_size", "result_step", "source_step", ("tile_length", "tile_samples"))
_RUNS = ("tap", "first_result", "first_source", "count")
_MAGIC = ("divisor", "multiplier", "shift")

LAYOUTS = {
    layout.name: layout
    for layout in [
        Layout("sizes", 1, ("in_channels", "out_channels", "pairs")),
        Layout("block_lut", 2, ("first_channel", "input_count", "output_count", "first_pair")),
        Layout("ck_lut", 3, ("channel",)),
        Layout("updat_grid", 4, ("item", "first_feed", "first_link", ("feed_count", "link_count"))),
        Layout("sorted_inputs", 5, ("place",)),
        Layout("sorted_outputs", 6, ("place",)),
        Layout("fprop_grid", 10, _GRID),
        Layout("fprop_results", 11, ("channel",)),
        Layout("fprop_links", 12, _LINKS),
        Layout("fprop_places", 13, ("place",)),
        Layout("fprop_bsr_groups", 14, _GROUPS),
        Layout("fprop_bsr_columns", 15, ("column",)),
        Layout("fprop_sorted_groups", 16, _GROUPS),
        Layout("fprop_sorted_columns", 17, ("column",)),
        Layout("bprop_grid", 20, _GRID),
        Layout("bprop_results", 21, ("channel",)),
        Layout("bprop_links", 22, _LINKS),
        Layout("bprop_places", 23, ("place",)),
        Layout("bprop_bsr_groups", 24, _GROUPS),
        Layout("bprop_bsr_columns", 25, ("column",)),
        Layout("bprop_sorted_groups", 26, _GROUPS),
        Layout("bprop_sorted_columns", 27, ("column",)),
        Layout("norm_lut", 30, ("first_pair", "pair_count", "pair_step")),
        Layout("cudnn_calls", 40, ("first_block", "block_count")),
        Layout("cudnn_blocks", 41, ("block",)),
        Layout("quad_sizes", 50, ("in_channels", "taps")),
        Layout("quad_rows", 51, ("first_block", "block_count")),
        Layout("quad_feeds", 52, (("quad", "tap"),)),
        Layout("magic_trs", 100, _MAGIC),
        Layout("mpq_axes", 110, _AXES),
        Layout("mpq_lut", 111, _RUNS),
        Layout("mpq_phases", 112, ("first_run",)),
        Layout("mpq_tiles", 113, ("tile",)),
        Layout("mpq_magic", 114, _MAGIC),
        Layout("dhw_axes", 120, _AXES),
        Layout("dhw_lut", 121, _RUNS),
        Layout("dhw_phases", 122, ("first_run",)),
        Layout("dhw_tiles", 123, ("tile",)),
        Layout("dhw_magic", 124, _MAGIC),
    ]
}
