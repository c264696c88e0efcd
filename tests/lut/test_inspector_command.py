"""`blocksparse-lut`, run as pip's script runs it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
LENET = ROOT / "examples" / "lenet5_c3.json"
ENTRY_POINT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["blocksparse-lut"]
WITHOUT_TENSORFLOW = "sys.modules['tensorflow'] = sys.modules['keras'] = None"


def command(*arguments, before=WITHOUT_TENSORFLOW):
    module, function = ENTRY_POINT.split(":")
    script = f"import sys\n{before}\nfrom {module} import {function}\nsys.exit({function}())"
    return [sys.executable, "-c", script, *map(str, arguments)]


def lut(*arguments, status=0, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command(*arguments, **options), capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stderr
    return done.stderr if status == 2 else done.stdout


def test_summary():
    facts = json.loads(lut("summary", LENET, "--json"))
    assert (facts["version"], facts["blocks"], facts["weights"], facts["dense_weights"]) == (1, 16, 1500, 2400)
    assert (facts["output_size"], facts["flops"], facts["shared_inputs"]) == ([10, 10], 300_000, 6)
    assert "1,500 (dense: 2,400)" in lut("summary", LENET)


@pytest.mark.parametrize(
    ("options", "weights", "output_size"),
    [
        ("--grouped 4", 64 * 16 * 9, [32, 32]),
        ("--random 0.25 --channels 128x64 --block 8 --filter 5 --image 9x20 --strides 2", 2048 * 25, [5, 10]),
        ("--depthwise --channels 6 --image 10 --padding VALID", 18, [8]),
        ("--banded --channels 8 --block 4 --filter 1x3x3", 48 * 9, [32, 32, 32]),
    ],
)
def test_options_stand_in_for_a_file(options, weights, output_size):
    facts = json.loads(lut("summary", *options.split(), "--json"))
    assert (facts["weights"], facts["output_size"]) == (weights, output_size)


def test_table():
    lines = lut("table", LENET, "--name", "fprop_grid", "--rows", "15:").splitlines()
    assert lines[0].split()[-2:] == ["result_count", "lanes"]
    assert len(lines) == 3 and lines[2].split()[0] == "15"
    item = json.loads(lut("table", LENET, "--item", 0, "--json"))
    assert (item["result_channels"], item["source_channels"]) == ([0], [0, 1, 2])
    assert "0-13" in lut("table", LENET, "--item", 0)
    assert "dhw_tiles" in lut("table", LENET)


def test_a_block_row():
    row = json.loads(lut("table", LENET, "--block-row", 1, "--order", "sorted", "--json"))
    assert (row["version"], row["result_channels"]) == (1, [*range(8, 16)])
    assert row["blocks"] == [{"column": 0, "source_channels": [*range(6)]}]
    assert "8-15" in lut("table", LENET, "--block-row", 0, "--pass", "bprop")


def test_output_pipes_into_head():
    arguments = command("table", "--random", 0.25, "--channels", 1024, "--block", 8, "--name", "ck_lut")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        assert b"channel" in process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_check():
    assert "exactly once" in lut("check", LENET)
    faulty_planner = """
import blocksparse.lut.image_tables as tables
exact = tables.magic
tables.magic = lambda divisor: exact(divisor)._replace(multiplier=exact(divisor).multiplier - (divisor == 25))
"""
    assert "magic_trs row 0: it gives" in lut("check", LENET, status=1, before=faulty_planner)


@pytest.mark.parametrize(("name", "signature"), [("plan.png", b"\x89PNG"), ("plan.SVG", b"<?xml")])
def test_plot(tmp_path, name, signature):
    lut("plot", LENET, "-o", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(signature)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_run(dtype):
    passes = json.loads(lut("run", LENET, "--dtype", dtype, "--json"))["passes"]
    assert [row["pass"] for row in passes] == ["fprop", "bprop", "updat"]
    assert all(0 < row["error"] < (1e-5 if dtype == "float32" else 8e-3) and row["gflops"] > 0 for row in passes)


def test_run_fails_on_a_wrong_result_and_names_a_missing_pycuda():
    wrong = "import blocksparse.core._reference as r; right = r.bprop; r.bprop = lambda *a: right(*a) * 1.001"
    assert lut("run", LENET, status=1, before=wrong).count("WRONG") == 1
    assert "pycuda" in lut("run", LENET, "--device", "cuda", status=2, before="sys.modules['pycuda'] = None").lower()


def test_a_file_as_an_editor_saves_it(tmp_path):
    text = LENET.read_text().replace("VALID", "Valid").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "map.json").write_bytes(text.encode(encoding))
        assert lut("summary", tmp_path / "map.json") == lut("summary", LENET)


GOOD = '"BCK": [[[0], [0]]], "TRS": [3], "DHW": [8]'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("{" + GOOD + ",}", "not JSON: "),
        ("[]", "must hold an object"),
        ('{"BCK": [[[0], [0]]], "TRS": [3]}', "field DHW is missing"),
        ("{" + GOOD + ', "stride": 2}', "field 'stride' is unknown"),
        ("{" + GOOD + ', "TRS": [5]}', "field 'TRS' is given twice"),
        ("{" + GOOD + ', "strides": [0]}', "strides[0] must be an integer"),
        ("{" + GOOD + ', "padding": "full"}', "padding must be"),
        ("{" + GOOD + ', "cudnn_rule": {"size": 1}}', "cudnn_rule: "),
        ('{"BCK": [[[0], [1.5]]], "TRS": [3], "DHW": [8]}', "BCK: block 0: each output"),
    ],
)
def test_a_bad_source_gets_one_line(tmp_path, text, cause):
    path = tmp_path / "map.json"
    if text is not None:
        path.write_text(text)
    (line,) = lut("summary", path, status=2).splitlines()
    assert line.startswith(f"blocksparse-lut: {path}: ") and cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["summary"], "give a SOURCE"),
        (["summary", LENET, "--grouped", 2], "is given too"),
        (["table", LENET, "-n", "grid"], "table must be one of"),
        (["table", LENET, "--item", 16], "item must be an integer from 0 to 15"),
        (["plot", LENET, "-o", "plan.txt"], ".png or .svg"),
    ],
)
def test_bad_options_get_one_line(arguments, cause):
    (line,) = lut(*arguments, status=2).splitlines()
    assert cause in line


def test_a_model(tmp_path):
    import keras

    from blocksparse import ChannelMap, layers
    from blocksparse.lut import inspector

    def saved(middle, size=8):
        inner = keras.Sequential([layers.BlocksparseConv(middle, 1, name="mix"), keras.layers.ReLU()], name="inner")
        x = keras.layers.Conv2D(16, 1)(inputs := keras.Input((size, size, 3)))
        x = layers.BlocksparseConv(ChannelMap.grouped(16, 16, 4), 3, name="[first]")(x)
        x = keras.layers.Add()([x, inner(keras.layers.BatchNormalization()(x))])
        outputs = layers.BlocksparseConvTranspose(ChannelMap.grouped(16, 8, 4), 2, 2, name="up")(x)
        keras.Model(inputs, outputs).save(tmp_path / "model.keras")
        return tmp_path / "model.keras"

    source = inspector.load(saved(ChannelMap.shuffled(16, 16, 4)))
    sizes = {name: plan.geometry.input_size for name, plan in source.plans.items()}
    assert (sizes, source.reach) == ({"[first]": (8, 8), "inner/mix": (6, 6), "up": (12, 12)}, 1)

    path = saved(ChannelMap.grouped(16, 16, 2), size=None)
    with pytest.raises(ValueError, match="takes images of any size"):
        inspector.load(path)
    text = lut("summary", path, "--image", 8, before="")
    assert "[first]" in text and "50.0% of the pairs" in text
    assert "needs TensorFlow" in lut("summary", path, status=2)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"model\.keras: the file is damaged or cut short"):
        inspector.load(path)
