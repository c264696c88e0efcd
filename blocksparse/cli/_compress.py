"""Prunes a model and rounds it to int8, by what it does to a few hundred unlabelled samples, and compiles it."""

import argparse
import contextlib
import io
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ._common import Outcome, check_output, positive
from ._samples import PHOTO_SUFFIXES, Format, batches_of, photos_in, read_arrays

_PHOTOS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="an ONNX file")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the compiled file")
    add("--calibration", type=Path, required=True, metavar="PATH", help="a .npy or .npz file, or a folder of photos")
    how_far = parser.add_mutually_exclusive_group().add_argument
    how_far("--density", type=float, help="the share of the operations to keep; without it nothing is pruned")
    how_far("--max-change", type=float, metavar="SHARE", help="finds the lowest density that changes outputs no more")
    add("--float32", action="store_true", help="prunes, but stays in floats")
    add("--exclude", nargs="+", action="extend", metavar="LAYER", help="layers to leave as they are")
    add("--standard", type=Path, metavar="FILE", help="also saves the model in standard operators, for any runtime")
    add("--plot", type=Path, metavar="FILE", help="draws the report")
    add = parser.add_argument_group(
        "photos", "Pixels go from 0 to 1, and then become (pixel - mean) / std."
    ).add_argument
    add("--mean", type=float, nargs="+", help="as in training: one for each channel, or one for all")
    add("--std", type=float, nargs="+", help="likewise")
    add("--size", type=positive, nargs=2, metavar=("HEIGHT", "WIDTH"), help="for a model that takes any size")
    add("--bgr", action="store_true", help="for a model that takes blue first, as --mean and --std then do")
    add("--photos", type=positive, metavar="COUNT", help=f"how many to take from a larger folder ({_PHOTOS})")


def run(options: argparse.Namespace) -> Outcome:
    from .. import onnx

    has_weights_beside = _check_outputs(options)
    if options.float32 and options.density is None and options.max_change is None:
        raise ValueError("--float32 needs --density or --max-change: without them nothing changes")
    with contextlib.redirect_stdout(io.StringIO()):  # the report comes once the files are saved
        standard, report = onnx.sparsify(
            options.model,
            options.density,
            calibration=_calibration(options),
            int8=not options.float32,
            max_change=options.max_change,
            exclude=options.exclude,
            verbose=not options.json,
            return_report=True,
        )
    compiled, compilation = onnx.compile(standard, verbose=False, return_report=True)
    onnx.save(compiled, options.output, external_data=has_weights_beside)
    if options.standard:
        onnx.save(standard, options.standard, external_data=has_weights_beside)
    if options.plot:
        with tempfile.TemporaryDirectory(prefix=".", dir=options.plot.parent) as folder:
            report.plot(drawn := Path(folder, options.plot.name))
            drawn.replace(options.plot)
    saved = ", ".join(str(own) for own in (options.output, options.standard, options.plot) if own)
    table, _, _ = str(report).rpartition(ending := str(report.measured))
    facts = {"output": str(options.output), "converted": compilation.converted, **asdict(report)}
    return Outcome(f"{table}{compilation.notes[0]}\nSaved {saved}\n{ending}", facts)


def _check_outputs(options: argparse.Namespace) -> bool:
    outputs = [own for own in (options.output, options.standard, options.plot) if own]
    if len({own.resolve() for own in outputs}) < len(outputs):
        raise ValueError("--output, --standard and --plot must be different files")
    for own in outputs:
        has_weights_beside = check_output(own, options.model)
        is_photo = options.calibration.resolve() in own.resolve().parents and own.suffix.lower() in PHOTO_SUFFIXES
        if own.exists() and (is_photo or own.samefile(options.calibration)):
            raise ValueError(f"the output would overwrite {own}, which is part of the calibration: choose another name")
    if options.plot:
        from matplotlib.backend_bases import FigureCanvasBase

        if options.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot must end in .png, .svg, .pdf or the like, got {options.plot}")
    return has_weights_beside


def _calibration(options: argparse.Namespace) -> Any:
    import onnx_ir as ir

    from ..onnx._feeds import Inputs, sizes_of
    from ..onnx._files import load

    if not options.calibration.is_dir():
        arrays = read_arrays(options.calibration)
        if given := [name for name in ("mean", "std", "size", "bgr", "photos") if getattr(options, name)]:
            raise ValueError(
                f"--{given[0]} is for photos: {options.calibration} must hold inputs as the model takes them"
            )
        return arrays
    first, *others = Inputs(ir.from_proto(load(options.model, weights=False)).graph).values or [None]
    if first is None or others:
        raise ValueError("photos suit only a model with one input: give a .npz file with an array for each input")
    wanted = Format.of(first.name, sizes_of(first), options.size)
    if first.dtype != ir.DataType.UINT8:
        _check_statistics(options.mean, options.std, wanted.channels)
    elif options.mean or options.std:
        raise ValueError(f"input {first.name!r} takes the photos' bytes: leave --mean and --std out")
    files = photos_in(options.calibration, options.photos or _PHOTOS)
    return batches_of(files, wanted, options.mean, options.std, options.bgr)


def _check_statistics(mean: list[float] | None, std: list[float] | None, channels: int) -> None:
    if not (mean and std):
        raise ValueError(
            "photos need --mean and --std, as the model was trained with. For most ImageNet models those are "
            "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225, and for pixels from 0 to 1 --mean 0 --std 1"
        )
    if not {len(mean), len(std)} <= {1, channels}:
        raise ValueError(f"--mean and --std must have one number, or one for each of the {channels} channels")
    if not all(0 <= own <= 1 for own in mean) or not all(0 < own <= 1 for own in std):
        raise ValueError(
            "--mean must be from 0 to 1, and --std above 0 and at most 1, since they are for pixels from 0 to 1. "
            "Divide numbers that are meant for pixels up to 255 by 255"
        )
