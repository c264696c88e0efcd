"""The example that runs a residual unit on the CUDA kernels, with random weights in place of the pretrained ones."""

import pytest
from resnet50_weights import random_weights

from blocksparse import core


@pytest.fixture
def run(gpu, tmp_path):
    """Runs the example on a file that holds only the unit's tensors, less any named."""
    safetensors = pytest.importorskip("safetensors.numpy")
    import resnet50_unit

    def with_weights(without=None):
        tensors = {name: array for name, array in random_weights(16).items() if name.startswith("layer1.0.")}
        tensors.pop(without, None)
        safetensors.save_file(tensors, tmp_path / "unit.safetensors")
        return resnet50_unit.main([str(tmp_path / "unit.safetensors"), "--batch=1", "--size=5"])

    return with_weights


def test_the_unit_is_right_in_every_precision(run, capsys):
    assert run() == 0
    assert capsys.readouterr().out.count(" ok: ") == 3


def test_a_lost_residual_fails_it(run, monkeypatch, capsys):
    whole = core.CorePlan.run
    monkeypatch.setattr(core.CorePlan, "run", lambda *args, residual, **options: whole(*args, **options))
    assert run() == 1
    assert capsys.readouterr().out.count("FAILED") == 3


def test_a_missing_tensor_is_named(run):
    with pytest.raises(SystemExit, match=r"lack 'layer1\.0\.bn2\.running_var'"):
        run(without="layer1.0.bn2.running_var")
