"""Files, good and bad, through `compile`, the `blocksparse` command and the inspector."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import blocksparse.onnx
from blocksparse.cli import main
from blocksparse.lut.inspector import sources
from blocksparse.lut.inspector.replay import check
from blocksparse.onnx import _files
from blocksparse.onnx._comparison import _difference
from tests.onnx.models import Builder, assert_same_results, feeds_of


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is also in the working folder, as model.onnx."""
    monkeypatch.chdir(tmp_path)
    b = Builder(x=["n", 64, "h", "w"])
    y = b.Relu(b.conv("x", 64, block=(16, 16), name="first"))
    proto = b.model(b.ConvTranspose(y, b.weights(64, 32, 2, 2, block=(16, 16)), strides=[2, 2], name="up"))
    onnx.save(proto, "model.onnx")
    return proto


def refusal(capsys, command):
    assert main(command.split()) == 2
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1
    return error


def test_compile_and_bench(model, capsys, tmp_path):
    assert main(["compile", "model.onnx", "-o", "fast.onnx", "--force", "--exclude", "up", "--json"]) == 0
    assert [layer["skipped"] for layer in json.loads(capsys.readouterr().out)["layers"]] == [None, "excluded"]
    assert sorted(own.name for own in tmp_path.iterdir()) == ["fast.onnx", "model.onnx"]
    assert_same_results(model, "fast.onnx", feeds_of(model, n=1, h=4, w=5))
    quick = ["--shape", "x=2,64,6,6", "--threads", "1", "--seconds", "0.01"]
    assert main(["bench", "model.onnx", *quick, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["difference"] < 1e-5 and found["speedup"] == found["stock_seconds"] / found["seconds"]
    assert found["shapes"] == {"x": [2, 64, 6, 6]} and "first" in [node["name"] for node in found["nodes"]]
    assert main(["bench", "fast.onnx", *quick]) == 0
    assert "--against" in capsys.readouterr().out

    model.graph.node[1].op_type = "Tanh"
    onnx.save(model, "other.onnx")
    assert main(["bench", "fast.onnx", "--against", "other.onnx", *quick]) == 1
    assert "the outputs differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compile model.onnx -o ./model.onnx", "overwrite"),
        ("compile model.onnx -o absent/fast.onnx", "folder"),
        ("compile absent.onnx -o fast.onnx", "absent.onnx: No such file"),
        ("compile model.onnx", "-o"),
        ("bench model.onnx", "--shape x=?,64,?,?"),
        ("bench model.onnx --shape y=1,64,4,4", "no input 'y'"),
        ("bench model.onnx --shape x=1,3,4,4", "has the shape"),
        ("bench model.onnx --shape x=1,64,4,4 --batch 8", "batch of 8"),
        ("bench model.onnx --batch 0", "1 or more"),
    ],
)
def test_bad_arguments(model, capsys, command, cause):
    assert cause in refusal(capsys, command)
    assert onnx.load("model.onnx") == model


def test_files_that_are_no_model(model, capsys, tmp_path):
    whole = model.SerializeToString()
    with zipfile.ZipFile("archive", "w") as archive:
        archive.writestr("config.json", "{}")
    for data, cause in [
        (b"", "is empty"),
        *((whole[:length], "cut short") for length in (100, len(whole) // 2, len(whole) - 1, len(whole) - 6)),
        ((tmp_path / "archive").read_bytes(), "torch.onnx.export"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ]:
        (tmp_path / "bad.onnx").write_bytes(data)
        assert cause in refusal(capsys, "compile bad.onnx -o fast.onnx")
    assert not (tmp_path / "fast.onnx").exists()
    with pytest.raises(TypeError, match="path of an ONNX file"):
        blocksparse.onnx.compile(whole)


def test_weights_beside_the_model(model, capsys, tmp_path):
    (tmp_path / "in").mkdir()
    blocksparse.onnx.save(model, "in/model.onnx", external_data=True)
    assert "overwrite" in refusal(capsys, "compile in/model.onnx -o in/model.onnx.data")
    for _ in range(2):
        assert main(["compile", "in/model.onnx", "-o", "fast.onnx", "--force"]) == 0
    assert _files.weight_files(onnx.load("fast.onnx", load_external_data=False)) == ["fast.onnx.data"]
    with pytest.raises(ValueError, match=r"still in model\.onnx\.data"):
        blocksparse.onnx.compile(onnx.load("in/model.onnx", load_external_data=False))
    capsys.readouterr()
    (data := tmp_path / "in/model.onnx.data").write_bytes(data.read_bytes()[:-100])
    assert "in/model.onnx.data" in refusal(capsys, "compile in/model.onnx -o again.onnx")
    data.unlink()
    assert "in/model.onnx.data, which is missing" in refusal(capsys, "compile in/model.onnx -o again.onnx")
    assert_same_results(model, "fast.onnx", feeds_of(model, n=1, h=4, w=5))


def test_a_model_too_large_for_one_file_gets_two(model, monkeypatch, tmp_path):
    monkeypatch.setattr(_files, "_MOST_INLINE_BYTES", 1000)
    blocksparse.onnx.save(model, "large.onnx")
    assert (tmp_path / "large.onnx").stat().st_size < 2000
    assert_same_results(model, "large.onnx", feeds_of(model, n=1, h=4, w=5))


def test_the_inspector_opens_a_compiled_file(model):
    with pytest.raises(ValueError, match="no block-sparse layer"):
        sources.load("model.onnx")
    blocksparse.onnx.save(blocksparse.onnx.compile(model, force=True, verbose=False), "fast.onnx")
    with pytest.raises(ValueError, match="--image"):
        sources.load("fast.onnx")
    plans = sources.load("fast.onnx", 6).plans
    assert {name: plan.channel_map.density for name, plan in plans.items()} == {"first": 0.25, "up": 0.5}
    assert not any(map(check, plans.values()))


def test_outputs_that_are_not_finite_must_match():
    want = np.array([3, 4, -np.inf, np.nan])
    assert _difference(want, want + [0, 1, 0, 0]) == pytest.approx(0.2)  # noqa: RUF005
    assert _difference(want, np.array([3, 4, 0, np.nan])) == _difference(want[:2], want[2:]) == np.inf


def test_the_command_needs_no_framework(model):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'torch', 'jax']));"
        "from blocksparse.cli import main; sys.exit(main('compile model.onnx -o fast.onnx --force'.split()))"
    )
    root = str(blocksparse.onnx.__path__[0] + "/../..")
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r});{script}"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"") and b"2 of 2 layers" in done.stdout
