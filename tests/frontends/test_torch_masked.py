"""PyTorch's modules in the blocks of the int8 kernels."""

import copy
import io

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from blocksparse.torch import densify, recover, restore, sparsify  # noqa: E402

LAYERS = (2, 4)


def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1)
    return nn.Sequential(*layers, nn.BatchNorm2d(16)).eval()


def blocks_of(weight):
    return weight.detach().unflatten(1, (-1, 4)).ne(0).any(2)


def pruned(**options):
    return sparsify(build(), 0.25, block="int8", verbose=False, **options)


def test_each_layer_keeps_its_largest_blocks():
    dense, sparse = build(), pruned()
    for place in LAYERS:
        sizes = dense[place].weight.detach().unflatten(1, (-1, 4)).square().sum(2)
        sizes[sizes == sizes.amax((1, 2, 3), keepdim=True)] += 1  # each output keeps its own largest
        kept = sizes > sizes.quantile(0.75)
        assert isinstance(sparse[place], nn.Conv2d)
        assert torch.equal(sparse[place].weight, dense[place].weight * kept.repeat_interleave(4, 1))
    assert type(sparse[0]) is nn.Conv2d


@pytest.mark.parametrize("calibrates", [False, True])
def test_training_and_recovery_keep_the_zeros(calibrates):
    images = torch.rand(32, 3, 8, 8)
    sparse = pruned(calibration=images if calibrates else None)
    before = copy.deepcopy(sparse)
    optimizer = torch.optim.AdamW(sparse.parameters())
    sparse(images).square().mean().backward()
    optimizer.step()
    recover(sparse, build(), images, verbose=False)
    for place in LAYERS:
        assert torch.equal(blocks_of(sparse[place].weight), blocks_of(before[place].weight))
        assert not torch.equal(sparse[place].weight, before[place].weight)
    assert blocks_of(sparse[2].weight).float().mean() < 0.5


def test_it_saves_loads_and_densifies():
    sparse, images = pruned(), torch.rand(2, 3, 8, 8)
    torch.save(sparse, file := io.BytesIO())
    plain = densify(sparse)
    for other in torch.load(io.BytesIO(file.getvalue()), weights_only=False), restore(build(), sparse.state_dict()):
        assert type(other[2]) is type(sparse[2]) and torch.equal(other(images), sparse(images))
    assert type(plain[2]) is nn.Conv2d and plain.state_dict().keys() == build().state_dict().keys()
    assert torch.equal(plain(images), sparse(images))


def test_it_can_be_pruned_further():
    first = pruned()
    second = sparsify(first, 0.125, block="int8", verbose=False)
    assert blocks_of(second[2].weight).float().mean() == 0.125
    assert not (second[2].int8_mask & ~first[2].int8_mask).any()


def test_a_computed_weight_is_masked_too():
    sparse, images = sparsify(nn.Conv1d(16, 8, 3), 0.5, block="int8", verbose=False), torch.rand(2, 16, 9)
    want = nn.functional.conv1d(images, sparse.weight + sparse.int8_mask, sparse.bias)
    nn.utils.parametrize.register_parametrization(sparse, "weight", shift := nn.Identity())
    shift.forward = lambda weight: weight + 1
    for model in sparse, densify(sparse):
        torch.testing.assert_close(model(images), want)


@pytest.mark.filterwarnings("ignore")
def test_its_export_compiles_to_the_int8_kernels(tmp_path):
    pytest.importorskip("onnxscript")
    import blocksparse.onnx

    sparse, images = pruned(), torch.rand(32, 3, 8, 8)
    file, free = tmp_path / "model.onnx", [{0: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(sparse, (images,), file, input_names=["x"], dynamic_shapes=free, verbose=False)
    model = blocksparse.onnx.sparsify(file, calibration=torch.rand(64, 3, 8, 8).numpy(), int8=True, verbose=False)
    fast, report = blocksparse.onnx.compile(model, force=True, verbose=False, return_report=True)
    assert [(own.skipped, own.density) for own in report.layers[1:]] == [(None, 0.25)] * 2
    want = sparse(images).detach().numpy()
    got = blocksparse.onnx.InferenceSession(fast).run(None, {"x": images.numpy()})[0]
    np.testing.assert_allclose(got, want, atol=0.03 * np.abs(want).max())
