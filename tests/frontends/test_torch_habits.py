"""Calibration of PyTorch models and loaders as people write them. Each is compared with its plain form."""

import dataclasses
import itertools
import random
import types
from collections import namedtuple
from functools import cache

import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from blocksparse.torch import densify, sparsify  # noqa: E402

Pair = namedtuple("Pair", "logits name")


@dataclasses.dataclass
class Result:
    logits: object
    loss: object = None


def samples(count, seed):
    """Their channels are mixtures of a few."""
    mixing = torch.randn(6, 16, generator=torch.Generator().manual_seed(9))
    return (torch.randn(count, 5, 6, generator=torch.Generator().manual_seed(seed)) @ mixing + 1).movedim(-1, 1)


IMAGES, UNSEEN = samples(42, 0), samples(64, 1)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = nn.Conv1d(16, 32, 3), nn.Conv1d(32, 16, 1), nn.Linear(16, 10)
        self.head.weight.data[:, ::2] *= 0.05  # which only a gradient tells
        self.register_buffer("calls", torch.zeros(()))
        self.history, self.cache = [], None

    def features(self, x):
        return self.second(self.first(x).relu())

    def logits(self, x):
        return self.head(self.features(x).mean(-1))

    def forward(self, x):
        return self.logits(x)


def with_forward(forward):
    return type("Model", (Plain,), {"forward": forward})()


def calibrated(model, data=IMAGES, scope="model"):
    return sparsify(model, 0.4, data, scope=scope, verbose=False, return_report=True)


@torch.no_grad()
def error_of(sparse, images=UNSEEN, columns=slice(None)):
    got, want = sparse.float().logits(images)[:, columns], Plain().logits(images)[:, columns]
    return float((got - want).square().mean().sqrt() / want.std(correction=0))


@cache
def plain(scope="model"):
    return calibrated(Plain(), scope=scope)


def assert_as_plain(sparse, report):
    torch.testing.assert_close(sparse.logits(UNSEEN), plain()[0].logits(UNSEEN), atol=1e-4, rtol=0)
    assert report.measured.output_change == pytest.approx(error_of(sparse, IMAGES[7::8]), rel=1e-3)


def refilling():
    buffer = torch.empty(6, 16, 5)
    return (buffer.copy_(batch) for batch in IMAGES.split(6))


LOADERS = {
    "refilling": refilling,
    "dicts": lambda: [
        {"mask": own[:, :1], "id": ["a"], "label": own[:, 0, 0].long(), "image": own} for own in IMAGES.split(8)
    ],
    "named": lambda: [{"clean": -own, "x": own} for own in IMAGES.split(8)],
    "single samples": lambda: TensorDataset(IMAGES, torch.zeros(42)),
    "not stacked": lambda: DataLoader(IMAGES, 7, collate_fn=list),
    "endless": lambda: itertools.cycle(DataLoader(TensorDataset(IMAGES), 8)),
    "with gradients": lambda: IMAGES.double().requires_grad_() * 1,
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(name):
    assert_as_plain(*calibrated(Plain(), LOADERS[name]()))


def remembering(self, x):
    self.calls += 1
    self.history.append(x)
    self.cache = self.logits(x) if self.cache is None else self.cache
    return self.cache


def in_place(self, x):
    x *= 2
    x[:] = x / 2
    return self.head(self.second(input=self.first(x).relu_()).mean(-1))


def keeping_statistics(self, x):
    y = self.logits(x)
    self.calls += y.mean()
    self.history.append(y.numpy())
    return y + 0 * self.calls


def checkpointed(reentrant):
    return lambda self, x: self.head(checkpoint(self.features, x, use_reentrant=reentrant).mean(-1))


def frozen_backbone(self, x):
    with torch.no_grad():
        features = self.features(x)
    return self.head(features.mean(-1))


FORWARDS = {
    "dict": lambda self, x: {"name": "a", "none": None, "n": 3, "logits": (y := self.logits(x)), "loss": y.sum()},
    "dataclass": lambda self, x: Result(y := self.logits(x), y.mean().view(1)),
    "named tuple": lambda self, x: [[Pair(self.logits(x), "a")], 0.5, torch.ones(8, 4)],
    "object": lambda self, x: types.SimpleNamespace(
        classes=(y := self.logits(x)).argmax(1), y=y, all=y.abs() * -np.inf
    ),
    "statistics": torch.no_grad()(keeping_statistics),
    "no_grad": torch.no_grad()(lambda self, x: self.logits(x) if len(x) else None),
    "inference_mode": torch.inference_mode()(lambda self, x: self.logits(x) if len(x) else None),
    "frozen backbone": frozen_backbone,
    "remembering": remembering,
    "in place": in_place,
    "optional": lambda self, x, mask=None, *args, scale=1, **kwargs: self.logits(x) * scale if mask is None else None,
    "keyword": lambda self, *, images: self.logits(images),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", FORWARDS)
def test_habits_that_change_nothing(name):
    assert_as_plain(*calibrated(with_forward(FORWARDS[name])))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: ((y := self.logits(x)).detach(), y),
        lambda self, x: self.logits(x).squeeze(),
        lambda self, x: (y := self.logits(x)) + 0.01 * torch.randn_like(y),
        torch.autocast("cpu", torch.bfloat16)(lambda self, x: self.logits(x)),
    ],
)
def test_habits_that_change_little(forward):
    sparse, report = calibrated(with_forward(forward), scope="layer")
    assert error_of(sparse) < 1.3 * error_of(plain("layer")[0])
    assert report.measured.output_change == pytest.approx(error_of(sparse, IMAGES[7::8]), rel=0.1)


@pytest.mark.parametrize("fill", [-np.inf, np.nan, -1e4, torch.finfo(torch.float32).min])
def test_masked_outputs_do_not_count(fill):
    model = with_forward(lambda self, x: self.logits(x).masked_fill(torch.arange(10) == 0, fill))
    (sparse, report), rest = calibrated(model, scope="layer"), slice(1, None)
    assert error_of(sparse, columns=rest) < 1.3 * error_of(plain("layer")[0], columns=rest)
    assert report.measured.output_change == pytest.approx(error_of(sparse, IMAGES[7::8], rest), rel=1e-3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.logits(x).argmax(1), "no output that can be compared"),
        (lambda self, x: (self.logits(x).mean(), None), "no output that can be compared"),
        (lambda self, x: self.logits(x).detach(), "no output of the model has a gradient"),
        (lambda self, x: self.logits(x).argmax(1).float(), "no output of the model has a gradient"),
        (lambda self, x, time: self.logits(x), "wrap it in a module"),
    ],
)
def test_models_that_cannot_be_calibrated(forward, message):
    with pytest.raises(ValueError, match=message):
        calibrated(with_forward(forward))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    sparse, _ = calibrated(Plain().to(dtype), IMAGES.to(dtype), "layer")
    assert {own.dtype for own in sparse.parameters()} == {dtype}
    assert error_of(sparse) < 1.3 * error_of(plain("layer")[0])


def test_outputs_that_a_hook_collects():
    model = with_forward(lambda self, x: (self.logits(x), self.cache)[1])
    model.head.register_forward_hook(lambda module, inputs, outputs: setattr(model, "cache", outputs))
    sparse, report = calibrated(model)
    assert_as_plain(sparse, report)
    assert torch.equal(sparse(UNSEEN), sparse.logits(UNSEEN)) and model.cache is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_no_gradient_reaches_a_scripted_part_or_a_tensor_outside_the_model():
    scale = torch.ones((), requires_grad=True)
    model = with_forward(lambda self, x: self.logits(x) * scale)
    model.head = torch.jit.script(model.head)
    assert_as_plain(*calibrated(model))
    assert scale.grad is None and all(own.grad is None for own in model.parameters())


def test_a_frozen_model_in_inference_mode():
    with torch.inference_mode():
        sparse, report = calibrated(Plain().requires_grad_(False))
        assert_as_plain(sparse, report)
    assert not any(own.requires_grad for own in sparse.parameters())


def test_branches_on_values():
    def forward(self, x):
        picked = x[:, 0, 0] > 1
        extra = self.subset(x[picked]).sum() * 0
        return self.head((self.features(x) if x[0, 0, 0] > 1 else self.other(x)).mean(-1)) + extra

    model = with_forward(forward)
    model.other, model.subset = nn.Conv1d(16, 16, 3), nn.Conv1d(16, 16, 1)
    sparse, report = sparsify(model, 0.5, samples(128, 0), scope="layer", verbose=False, return_report=True)
    assert [row.density for row in report.layers] == pytest.approx([0.5, 0.5, 0.5, 1], abs=0.02)
    assert "the same work for each sample" in report.layers[-1].skipped
    for part in ("features", "other"):
        got, want = (own.head(getattr(own, part)(UNSEEN).mean(-1)).detach() for own in (sparse, model))
        assert (got - want).std() < 0.3 * want.std()


def test_a_layer_that_feeds_only_an_argmax_is_not_given_up():
    model = with_forward(lambda self, x: (self.logits(x), self.other(x).argmax(1)))
    model.other = nn.Conv1d(16, 32, 3)
    assert calibrated(model)[1].layers[-1].density > 0.2


@pytest.mark.parametrize("fails", [False, True])
def test_no_trace_is_left(fails):
    def forward(self, x):
        self.calls += 1
        self.history.append(x.add_(0 * (random.random() + np.random.rand() + torch.rand(()))))
        self.cache = self.logits(x)
        return self.cache.detach() if fails else self.cache

    def state():
        attributes = [(id(own), [*map(id, vars(own).values())], len(own._forward_hooks)) for own in model.modules()]
        weights = [(own.requires_grad, own.grad is None or own.grad.tolist()) for own in model.parameters()]
        values = [own.tolist() for own in (*model.state_dict().values(), images, torch.get_rng_state())]
        return attributes, weights, values, len(model.history), random.getstate(), str(np.random.get_state())

    model, images = with_forward(forward), IMAGES.clone()
    model(UNSEEN[:3].clone())
    model.cache.sum().backward()  # its cache cannot be copied now
    model.second.eval().requires_grad_(False)
    before, loader = state(), DataLoader(images, 8, shuffle=True)
    if fails:
        with pytest.raises(ValueError, match="gradient"):
            calibrated(model, loader)
    else:
        sparse, _ = calibrated(model, loader)
        assert torch.equal(sparse.cache, model.cache) and (len(sparse.history), sparse.calls) == (1, 1)
        assert vars(sparse).keys() == vars(model).keys() and all(own.grad is None for own in sparse.parameters())
        for copy, own in zip(densify(sparse).children(), model.children(), strict=True):
            assert (copy.training, copy.weight.requires_grad) == (own.training, own.weight.requires_grad)
    assert state() == before
