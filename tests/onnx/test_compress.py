"""`blocksparse compress`, its photos and its example."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from blocksparse.cli import main
from blocksparse.cli._samples import photos_in, read_photo
from tests.onnx.models import Builder, session
from tests.onnx.test_command import refusal

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import compress
import resnet50_weights

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 8, 12, 3), np.uint8)
SAMPLES = ((PIXELS / 255 - [0.4, 0.5, 0.6]) / 0.25).astype(np.float32).transpose(0, 3, 1, 2)
COMMAND = "compress model.onnx --density 0.7 -o fast.onnx --calibration"
PHOTOS = f"{COMMAND} photos --mean 0.4 0.5 0.6 --std 0.25 --size 8 12"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder(x=["n", 3, "h", "w"])
    y = b.conv(b.Relu(b.Conv("x", b.normal(16, 3, 3, 3))), density=1, name="[red]$x\x1b")
    onnx.save(b.model(y), "model.onnx")
    np.savez("samples.npz", x=SAMPLES)
    for number, pixels in enumerate(PIXELS):
        (folder := Path("photos", "ab"[number // 8])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number:02}.{'PNG' if number % 2 else 'bmp'}")
    for name in ".DS_Store", "labels.csv", "a/._00.jpg":
        Path("photos", name).write_text("no photo")


def test_photos_give_what_their_arrays_give(capsys):
    assert main(f"{PHOTOS} --standard standard.onnx --plot report.png".split()) == 0
    text = capsys.readouterr().out
    assert "[red]$x\\x1b" in text and "held-out" in text.splitlines()[-2] and "ms before" in text.splitlines()[-1]
    assert Image.open("report.png").format == "PNG"
    assert main(f"{COMMAND} samples.npz -o other.onnx --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["measured"]["samples"] == 2
    assert Path("fast.onnx").read_bytes() == Path("other.onnx").read_bytes()
    dense, standard, fast = (
        session(f"{own}.onnx").run(None, {"x": SAMPLES})[0] for own in ("model", "standard", "fast")
    )
    np.testing.assert_allclose(fast, standard, atol=0.02 * dense.std())
    assert (fast - dense).std() < 0.3 * dense.std()


@pytest.mark.parametrize("kind", ["grey", "16 bits", "CMYK", "alpha", "palette", "rotated"])
def test_any_photo_is_read_as_its_clean_copy(kind):
    want = PIXELS[0, ..., [0] * 3].transpose(1, 2, 0) if kind in ("grey", "16 bits", "palette") else PIXELS[0]
    clean, exif = Image.fromarray(want), Image.Exif()
    exif[0x0112] = 6 if kind == "rotated" else 1
    stored = {
        "grey": clean.convert("L"),
        "16 bits": Image.fromarray(want[..., 0].astype(np.uint16) * 257),
        "CMYK": clean.convert("CMYK"),
        "alpha": clean.convert("RGBA"),
        "palette": clean.convert("L").convert("P"),
        "rotated": clean.rotate(90, expand=True),
    }[kind]
    stored.save(file := Path("photo.tif" if kind == "CMYK" else "photo.png"), exif=exif)
    np.testing.assert_array_equal(read_photo(file, (8, 12)), want)


def test_photos_come_from_all_subfolders():
    assert [file.parent.name for file in photos_in(Path("photos"), 4)] == list("aabb")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{COMMAND} photos --size 8 12", "need --mean and --std"),
        (f"{COMMAND} photos --mean 0 --std 1", "--size"),
        (f"{PHOTOS} --mean 124 116 104", "by 255"),
        (f"{PHOTOS} --std 1 1", "each of the 3"),
        (f"{PHOTOS} --max-change 0.1", "not allowed with"),
        (f"{PHOTOS} --density 2", "at most 1"),
        (f"{PHOTOS} --standard fast.onnx", "different files"),
        (f"{PHOTOS} --standard model.onnx", "overwrite"),
        (f"{PHOTOS} --plot photos/a/01.PNG", "overwrite"),
        (f"{PHOTOS} --plot report.doc", ".png"),
        (f"{COMMAND} samples.npz -o samples.npz", "overwrite"),
        (f"{COMMAND} samples.npz --mean 0 --std 1", "is for photos"),
        (f"{COMMAND} photos/labels.csv", ".npy or .npz"),
        (f"{COMMAND} missing", "No such file"),
        ("compress model.onnx -o fast.onnx --calibration samples.npz --float32", "needs --density"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_file(command, cause, capsys):
    assert cause in refusal(capsys, command)
    assert sorted(own.name for own in Path().iterdir()) == ["model.onnx", "photos", "samples.npz"]


def test_an_unreadable_photo_is_named(capsys):
    Path("photos/b/cut.png").write_bytes(Path("photos/a/01.PNG").read_bytes()[:200])
    assert "photos/b/cut.png" in refusal(capsys, PHOTOS)


def test_the_example_builds_the_network_that_pytorch_runs():
    import resnet50_torch
    import torch

    weights = resnet50_weights.random_weights(4)
    x = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    want = resnet50_torch.ResNet50(weights)(torch.from_numpy(x)).detach().numpy()
    got = session(compress.onnx_model(weights, 32)).run(None, {"x": x})[0]
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
