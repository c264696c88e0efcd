"""Calibration samples from a file of arrays, or from a folder of photos."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".ppm")


class Format(NamedTuple):
    """How a model takes a photo."""

    size: tuple[int, int]  # height and width
    channels: int
    channels_last: bool

    @classmethod
    def of(cls, name: str, shape: Sequence[int | None] | None, size: Sequence[int] | None) -> "Format":
        """`size` is the user's."""
        if shape is None or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise ValueError(f"input {name!r} has the shape {shape}, which is not that of photos: give a .npy file")
        channels_last = shape[1] not in (1, 3)
        own = shape[1:3] if channels_last else shape[2:]
        if size and any(fixed not in (None, given) for fixed, given in zip(own, size, strict=True)):
            raise ValueError(f"--size must fit the height and width of input {name!r}, which are {own}")
        height, width = size or own
        if height is None or width is None:
            raise ValueError(f"input {name!r} takes images of any size: give the usual one, as in --size 224 224")
        return cls((height, width), shape[3 if channels_last else 1] or 3, channels_last)


def read_arrays(path: Path) -> Any:
    """An array, or a dict of them by input name."""
    try:
        found = np.load(path, mmap_mode="r")
        if isinstance(found, np.ndarray):
            return found
        with found:
            return dict(found)
    except (ValueError, EOFError, zipfile.BadZipFile) as problem:
        raise ValueError(f"{path} must be a whole .npy or .npz file of numbers, or a folder of photos") from problem


def photos_in(folder: Path, most: int) -> list[Path]:
    """With those of its subfolders. If there are more, they are taken evenly, since each subfolder may be a class."""
    found = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in PHOTO_SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    if not found:
        raise ValueError(f"{folder} holds no photos, such as .jpg or .png files")
    count = min(most, len(found))
    return [found[number * len(found) // count] for number in range(count)]


def read_photo(file: Path, size: tuple[int, int], channels: int = 3) -> NDArray[np.uint8]:
    """Upright, scaled to cover the size, and cut to its middle. Channels come last."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as stored:
            photo = ImageOps.exif_transpose(stored)
        if photo.mode.startswith("I"):  # 16 bits, which `convert` would clip
            photo = Image.fromarray((np.asarray(photo) >> 8).clip(0, 255).astype(np.uint8))
        photo = (photo.convert("RGBA") if photo.mode == "P" else photo).convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        raise ValueError(f"the photo {file} cannot be read: remove or replace it ({problem})") from problem
    return np.asarray(ImageOps.fit(photo, size[::-1])).reshape(*size, channels)


def batches_of(files: Sequence[Path], wanted: Format, mean: Any, std: Any, bgr: bool) -> Iterator[NDArray[Any]]:
    """Of one photo each. Without a mean they stay bytes."""
    for file in files:
        pixels: NDArray[Any] = read_photo(file, wanted.size, wanted.channels)[None, ..., :: -1 if bgr else 1]
        if mean is not None:
            pixels = ((pixels / 255 - mean) / std).astype(np.float32)
        yield pixels if wanted.channels_last else pixels.transpose(0, 3, 1, 2)
