"""`blocksparse.torch.sparsify(calibration=...)`."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from blocksparse.torch import sparsify  # noqa: E402


class Unit(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.relu = quirk, nn.ReLU(inplace=True)
        self.first, self.norm = nn.Conv2d(16, 16, (3, 2), padding="same", bias=False), nn.BatchNorm2d(16)
        self.second, self.up = nn.Conv2d(16, 16, 3, 2, 1), nn.ConvTranspose2d(16, 4, 1)
        self.norm.running_mean.normal_(), self.norm.weight.data.normal_()

    def forward(self, x):
        y = self.norm(self.first(x))
        if self.quirk == "branch" and y.sum().isnan():
            raise ValueError
        if self.quirk == "in place":
            y.mul_(3)
        y += x
        return {"image": self.up(self.second(self.relu(y)))}


def samples(count, seed):
    """Their channels are mixtures of a few."""
    mixing = torch.randn(3, 16, generator=torch.Generator().manual_seed(9))
    return (torch.randn(count, 6, 6, 3, generator=torch.Generator().manual_seed(seed)) @ mixing + 1).movedim(-1, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("quirk", [None, "branch", "in place"])
def test_it_keeps_far_more_than_pruning_by_size_does_and_says_how_much(quirk):
    torch.manual_seed(0)
    dense, images = Unit(quirk), samples(128, 0)
    before = {name: value.clone() for name, value in dense.state_dict().items()}
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, torch.zeros(128)), 10)
    sparse, report = sparsify(dense, 0.6, loader, verbose=False, return_report=True)
    assert dense.training and sparse.training and all(map(torch.equal, before.values(), dense.state_dict().values()))

    @torch.no_grad()
    def error_of(model, images):
        got, want = (own.eval()(images)["image"] for own in (model, dense))
        return float((got - want).square().mean().sqrt() / want.std(correction=0))

    unseen = samples(32, 1)
    assert error_of(sparse, unseen) < error_of(sparsify(dense, 0.6, block=(1, 4), verbose=False), unseen) / 2.5
    assert report.measured.output_change == pytest.approx(error_of(sparse, images[7::8]), rel=1e-3)
    assert 0.57 < report.flops_after / report.flops_before <= 0.6
    assert "only plain convolutions" in report.layers[2].skipped


def test_samples_that_the_model_refuses():
    with pytest.raises(ValueError, match=r"the model refuses samples of shape \(6, 6, 16\)"):
        sparsify(Unit(None), 0.5, samples(8, 0).movedim(1, -1))


@pytest.mark.parametrize("block", [None, "int8"])
@pytest.mark.parametrize("bias", [False, True])
def test_outputs_keep_their_means(bias, block):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Conv2d(32, 32, 1, bias=bias), nn.BatchNorm2d(32)).eval()
    images = torch.randn(48, 32, 6, 6) + 20
    sparse = sparsify(dense, 0.5, calibration=images, block=block, verbose=False)
    with torch.no_grad():
        got, want = sparse(images), dense(images)
    assert not torch.allclose(got, want, atol=1e-2) and not dense[1].running_mean.any()
    assert ((got - want).mean((0, 2, 3)).abs() < 0.05 * want.std((0, 2, 3))).all()
