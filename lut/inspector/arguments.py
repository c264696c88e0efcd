"""The command line of `blocksparse-lut`, and the plans that its options describe."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from ..channel_map import ChannelMap
from ..geometry import Window
from ..integers import integers
from ..plan import Plan
from .bsr import ORDERS
from .plots import VIEWS
from .running import TOLERANCES
from .sources import Source, load
from .tables import PASSES

_PATTERNS = ("grouped", "shuffled", "depthwise", "banded", "random")
_DEFAULTS = {
    "channels": (64,),
    "block": (16,),
    "seed": 0,
    "filter": (3,),
    "strides": (1,),
    "dilations": (1,),
    "padding": "same",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([x×,]\d+){0,2}", text.lower()):
        raise argparse.ArgumentTypeError(f"must be 1 to 3 whole numbers such as 3 or 3x3, got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _rows(text: str) -> slice:
    if not (found := re.fullmatch(r"(\d+)|(\d*):(\d*)", text)):
        raise argparse.ArgumentTypeError(f"must be a row or a range such as 0:20, got {text!r}")
    one, *ends = (int(number) if number else None for number in found.groups())
    return slice(*ends) if one is None else slice(one, one + 1)


def _source_options() -> _Parser:
    parser = _Parser(add_help=False)
    parser.add_argument(
        "source",
        nargs="?",
        type=Path,
        metavar="SOURCE",
        help="a .keras or compiled .onnx model, or JSON of the op object's arguments",
    )
    parser.add_argument("--layer", help="one layer of a model")
    parser.add_argument(
        "--image", type=_sizes, metavar="HxW", help="for a pattern (32x32), or a model that takes any size"
    )
    group = parser.add_argument_group("a pattern, in place of SOURCE")
    patterns = group.add_mutually_exclusive_group()
    patterns.add_argument("--grouped", type=int, metavar="GROUPS")
    patterns.add_argument("--shuffled", type=int, metavar="GROUPS")
    patterns.add_argument("--depthwise", type=int, nargs="?", const=1, metavar="MULTIPLIER")
    patterns.add_argument("--banded", action="store_const", const=True, help="blocks that overlap by half")
    patterns.add_argument("--random", type=float, metavar="DENSITY")
    group.add_argument("--channels", type=_sizes, metavar="INxOUT", help="default: 64")
    group.add_argument("--block", type=_sizes, metavar="INxOUT", help="for --banded and --random; default: 16")
    group.add_argument("--seed", type=int, help="for --random; default: 0")
    for name in ("filter", "strides", "dilations"):
        group.add_argument(f"--{name}", type=_sizes, metavar="HxW", help=f"default: {3 if name == 'filter' else 1}")
    group.add_argument(
        "--padding", type=str.lower, choices=("same", "valid", "causal"), help="default: TensorFlow's same"
    )
    return parser


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="blocksparse-lut",
        description="See, verify and run the plan of a block-sparse convolution.",
        epilog="example: blocksparse-lut summary --random 0.25 --channels 128 --image 28x28",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, parents=[_source_options()], help=purpose, description=purpose)
        if name != "plot":
            own.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if name in ("summary", "run"):
            own.add_argument("--batch", type=int, default=8, help="default: 8")
        if name in ("table", "plot"):
            own.add_argument("--pass", dest="pass_name", choices=PASSES, default="fprop", help="default: fprop")
            own.add_argument("--tile", type=int, default=0, help="a row of the pass's tiles; default: 0")
        return own

    command("summary", "sizes, work, tables, kernels and advice")
    table = command("table", "one table, work item or BSR block row, or else the list of tables")
    shown = table.add_mutually_exclusive_group()
    shown.add_argument("--name", "-n", help="the table")
    shown.add_argument("--item", type=int, help="a row of the pass's grid: what it reads and writes")
    shown.add_argument("--block-row", type=int, metavar="ROW", help="a row of the pass's BSR matrix: its blocks")
    table.add_argument("--order", choices=ORDERS, default="natural", help="for --block-row; default: natural")
    table.add_argument("--rows", type=_rows, default=slice(None), metavar="FIRST:END", help="END is left out")
    table.add_argument("--phase", type=int, default=0, help="of a stride, for --item; default: 0")
    command("check", "replay the tables, and show that every product is done exactly once")
    plot = command("plot", "draw the connectivity, the z-order walk and one tile's footprint")
    plot.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .png or .svg file")
    plot.add_argument("--view", choices=VIEWS, action="append", help="may be repeated; default: all")
    run = command("run", "run the three passes, and print error, time and GFLOP/s")
    run.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    run.add_argument("--dtype", choices=TOLERANCES, default="float32")
    return parser.parse_args(arguments)


def source_of(options: argparse.Namespace) -> Source:
    given = {name: value for name in (*_PATTERNS, *_DEFAULTS) if (value := getattr(options, name)) is not None}
    if options.source and given:
        raise ValueError(f"--{next(iter(given))} describes a pattern, but {options.source} is given too")
    source = load(options.source, _one_or_each(options.image)) if options.source else _pattern(given, options.image)
    if options.layer is None:
        return source
    if options.layer in source.int8:
        return Source({}, int8={options.layer: source.int8[options.layer]})
    if options.layer not in source.plans:
        raise ValueError(f"--layer must be one of {', '.join([*source.plans, *source.int8])}, got {options.layer!r}")
    return Source({options.layer: source.plans[options.layer]})


def _one_or_each(sizes: Any) -> Any:
    return sizes[0] if isinstance(sizes, tuple) and len(sizes) == 1 else sizes


def _pattern(given: dict[str, Any], image: tuple[int, ...] | None) -> Source:
    name = next((name for name in _PATTERNS if name in given), None)
    if name is None:
        raise ValueError(f"give a SOURCE file, or one of {', '.join(f'--{name}' for name in _PATTERNS)}")
    settings = {key: _one_or_each(value) for key, value in (_DEFAULTS | given).items()}
    channels = integers("--channels", settings["channels"], 2)
    if name == "depthwise":
        if channels[0] != channels[1]:
            raise ValueError(f"--depthwise takes one number of --channels, and a multiplier; got {channels}")
        channel_map = ChannelMap.depthwise(channels[0], given[name])
    elif name == "banded":
        channel_map = ChannelMap.banded(channels[0], channels[1], settings["block"])
    elif name == "random":
        channel_map = ChannelMap.random(channels[0], channels[1], settings["block"], given[name], settings["seed"])
    else:
        channel_map = getattr(ChannelMap, name)(*channels, given[name])
    image = image or (32,) * (len(given["filter"]) if len(given.get("filter", ())) > 1 else 2)
    window = Window(
        integers("--filter", settings["filter"], len(image)),
        settings["strides"],
        settings["dilations"],
        settings["padding"],
    )
    return Source({name: Plan(channel_map, window.on(image))})
