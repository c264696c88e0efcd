"""PyTorch's `sparsify` on the graph: fused inference, channel orders, `Linear` modules and `recover`."""

import copy
import io
import threading
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from blocksparse.torch import BlocksparseLinear, densify, recover, restore, sparsify  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:blocksparse")


class Unit(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, 64, 1, bias=False), nn.BatchNorm2d(64)
        self.conv2, self.bn2 = nn.Conv2d(64, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 64, 3), nn.SiLU(), nn.MaxPool2d(2))
        self.units = nn.Sequential(Unit(64, 64), Unit(64, 128, 2))
        self.head = nn.Linear(128 * 9, 10)

    def forward(self, x):
        x = self.units(self.stem(x))
        return self.head(functional.dropout(x.view(x.size(0), -1), 0.5, self.training))


class Custom(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def randomized(model, seed=0):
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for vector in module.weight, module.bias, module.running_mean, module.running_var:
                vector.data.uniform_(0.5, 1.5)
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model.eval()


def fused(model, *arguments, **options):
    return sparsify(model, *arguments, fuse=True, verbose=False, return_report=True, **options)


def ops_of(model, *inputs):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.__name__.partition(".")[0])
            return op(*args, **kwargs or {})

    names = []
    with torch.no_grad():
        model(*inputs)
        with Recording():
            model(*inputs)
    return names


@torch.no_grad()
def assert_same(got, want, *inputs, **tolerances):
    got, want = (model(*(own.clone() for own in inputs)) for model in (got, want))
    torch.testing.assert_close(got, want, check_stride=True, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)


IMAGES = torch.randn(2, 3, 13, 14, generator=torch.Generator().manual_seed(0))
FEATURES = torch.randn(2, 32, 6, 7, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_each_chain_is_one_op(memory_format):
    model = randomized(Net())
    if memory_format is torch.channels_last:  # which its `view` does not take
        model = nn.Sequential(model.stem, model.units).eval()
    images = IMAGES.contiguous(memory_format=memory_format)
    sparse, report = fused(model, example_inputs=(images,))
    assert_same(sparse, model, images)
    assert [row.fused for row in report.layers[:3]] == [
        ("padding", "activation"),
        ("batch norm", "activation"),
        ("batch norm", "add", "activation"),
    ]
    assert report.layers[1].flops_before == 2 * 64 * 64 * 6 * 6
    names = ops_of(sparse, images)
    assert names.count("infer") == 6 and not any("norm" in name or "relu" in name or name == "add" for name in names)
    assert isinstance(sparse, type(model)) and set(model.state_dict()) <= set(sparse.state_dict())


def test_training_is_as_without_fusion():
    results = []
    for fuse in False, True:
        model = sparsify(randomized(Net()), 0.5, regroup=False, fuse=fuse, verbose=False).train()
        torch.manual_seed(0)
        model(IMAGES).square().sum().backward()
        results.append([*(own.grad for own in model.parameters()), model.units[0].bn1.running_mean])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


CHANGES = {
    "a weight": lambda model: model.units[0].conv2.weight.data.mul_(2),
    "a batch norm's vector": lambda model: model.units[0].bn1.running_var.data.mul_(2),
    "its epsilon": lambda model: setattr(model.units[0].bn1, "eps", 0.5),
    "its mode": lambda model: model.units[0].bn1.train(),
    "an activation": lambda model: setattr(model.units[0], "relu", nn.Tanh()),
    "a stride": lambda model: setattr(model.units[0].conv1, "dilation", (2, 2)),
    "a hook": lambda model: model.units[0].bn2.register_forward_hook(lambda module, inputs, result: -result),
    "a further unit": lambda model: model.units.append(nn.Hardtanh()),
    "the dtype": lambda model: model.double().register_forward_pre_hook(lambda module, inputs: inputs[0].double()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_is_seen(name):
    model = randomized(Net())
    assert_same(sparse := fused(model)[0], model, IMAGES)
    for own in model, sparse:
        CHANGES[name](own)
    assert_same(sparse, model, IMAGES)


def test_it_is_saved_copied_restored_and_undone():
    sparse = fused(randomized(Net()), 0.25)[0]
    ops_of(sparse, IMAGES)
    torch.save(sparse, file := io.BytesIO())
    file.seek(0)
    restored = restore(Net().eval(), sparse.state_dict(), fuse=True)
    for own in torch.load(file, weights_only=False), copy.deepcopy(sparse), restored:
        assert_same(own, sparse, IMAGES)
        assert ops_of(own, IMAGES) == ops_of(sparse, IMAGES)
    plain = densify(sparse)
    assert type(plain) is Net and vars(plain).keys() == vars(Net()).keys()
    assert_same(plain, sparse, IMAGES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_is_traced_and_compiled():
    sparse = fused(model := randomized(Net()))[0]
    with torch.no_grad():
        compiled = torch.compile(sparse, fullgraph=True, backend="aot_eager")
        exported = torch.export.export(sparse, (IMAGES,)).module()
        for own in compiled, exported, torch.fx.symbolic_trace(sparse), torch.jit.script(sparse):
            assert_same(own, model, IMAGES)


def test_threads_share_it():
    sparse, results = fused(model := randomized(Net()))[0], []
    call = torch.no_grad()(lambda own: results.append(own(IMAGES)))
    threads = [threading.Thread(target=call, args=(own,)) for own in [sparse, model] * 3]
    for step in "start", "join":
        for thread in threads:
            getattr(thread, step)()
    torch.testing.assert_close(results, [model(IMAGES)] * 6, rtol=1e-4, atol=1e-4)


def count_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.inner(x) * self.calls


FORWARDS = {
    "an add that broadcasts": lambda self, x: functional.leaky_relu(self.conv(x) + x.mean((2, 3), True), 0.3),
    "an add that converts": lambda self, x: functional.hardswish(self.conv(x) + x.double()),
    "an add of a number": lambda self, x: (self.conv(x) + x.shape[1]).relu(),
    "a second reader": lambda self, x: (y := self.norm(self.conv(x))).relu() * y,
    "an inner output": lambda self, x: {"inner": (y := self.conv(x)), "last": [self.norm(y)]},
    "a layer that runs twice": lambda self, x: self.conv(self.conv(x).relu()).relu(),
    "a batch norm that runs twice": lambda self, x: self.norm(self.conv(self.norm(x))),
    "an approximate GELU": lambda self, x: functional.gelu(self.conv(x), approximate="tanh"),
    "padding with ones": lambda self, x: self.conv(functional.pad(x, (1, 2), value=1.0)).relu(),
    "padding that crops": lambda self, x: self.conv(functional.pad(x, (1, -1, 0, 2))).relu(),
    "a functional batch norm": lambda self, x: functional.batch_norm(
        self.conv(x), self.norm.running_mean, self.norm.running_var, None, self.norm.bias, False, 0.1, 0.3
    ),
    "a branch on values": lambda self, x: self.inner(x) if x.sum() > 0 else -self.inner(x),
    "a count of its calls": count_calls,
    "autocast": lambda self, x: torch.autocast("cpu", enabled=False)(self.inner)(x),
    "a transposed layer": lambda self, x: self.up(x).relu().view(-1),
}


def custom(function):
    inner = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU6())
    parts = {"conv": nn.Conv2d(32, 32, 3, padding=1, groups=2), "norm": nn.BatchNorm2d(32), "inner": inner}
    return randomized(Custom(function, **parts, up=nn.ConvTranspose2d(32, 8, 3, 2, 1, 1)))


@pytest.mark.parametrize("name", FORWARDS)
def test_odd_forwards_keep_their_results(name):
    sparse = fused(model := custom(FORWARDS[name]))[0]
    for features in FEATURES, -FEATURES, FEATURES[:1, :, :4]:
        assert_same(sparse, model, features)


def test_what_cannot_be_traced_is_fused_in_parts():
    sparse, report = fused(custom(FORWARDS["a branch on values"]))
    assert {row.name: row.fused for row in report.layers} == {
        "conv": (),
        "inner.0": ("batch norm", "activation"),
        "up": (),
    }
    assert "not fused" in str(report) and ops_of(sparse, FEATURES).count("native_batch_norm") == 0


def change_in_place(self, x):
    kept = x
    x += self.conv(x).relu()
    return kept


@pytest.mark.parametrize(
    "function", [change_in_place, lambda self, x: self.inner(x) * (2 if isinstance(x, torch.Tensor) else 1)]
)
def test_a_trace_that_misses_something_is_not_used(function):
    sparse = fused(model := custom(function))[0]
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(sparse, model, FEATURES)
    with warnings.catch_warnings(action="error"):
        assert_same(sparse, model, FEATURES)


def test_autocast():
    sparse = fused(model := randomized(Net()))[0]
    with torch.autocast("cpu"):
        assert_same(sparse, model, IMAGES, rtol=0.05, atol=0.1)


def test_scattered_channels_are_put_side_by_side():
    model = randomized(Unit(64, 64))
    mask = torch.eye(4).kron(torch.ones(16, 16))[torch.randperm(64)][..., None, None]
    model.conv1.weight.data.mul_(mask + 0.01)
    (moved, report), apart = fused(model, {"conv1": 0.25}), sparsify(model, {"conv1": 0.25}, verbose=False)
    assert [row.density for row in report.layers] == [0.25, 1] and report.layers[0].regrouped
    for sparse, is_in_order in (moved, True), (apart, False):
        outputs = [output for _, block in sparse.conv1.channel_map.blocks for output in block]
        assert (outputs == list(range(64))) == is_in_order
    assert_same(moved, apart, torch.randn(2, 64, 5, 5))
    assert_same(moved.train(), apart.train(), torch.randn(2, 64, 5, 5))


def test_a_sparse_model_is_pruned_further():
    half = sparsify(randomized(Unit(64, 64)), 0.5, verbose=False)
    quarter, report = sparsify(half, 0.25, verbose=False, return_report=True)
    assert [row.density for row in report.layers] == [0.25, 0.25]
    assert torch.equal(quarter.conv2.weight, half.conv2.weight * (quarter.conv2.weight != 0))


def mixer(self, x):
    y = self.conv(x).permute(0, 2, 3, 1)
    return self.head((self.narrow(functional.gelu(self.widen(y))) + y).mean((1, 2)))


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"calibration": torch.randn(32, 32, 6, 7)}])
def test_linear_modules_on_images_are_pruned(options):
    parts = {"widen": nn.Linear(64, 256), "narrow": nn.Linear(256, 64, bias=False), "head": nn.Linear(64, 64)}
    model = randomized(Custom(mixer, conv=nn.Conv2d(32, 64, 1), **parts))
    sparse, report = sparsify(model, 0.25, scope="layer", exclude="conv", verbose=False, return_report=True, **options)
    assert [row.name for row in report.layers if row.density < 0.3] == ["widen", "narrow"]
    assert [row.fused for row in report.layers[1:]] == ([("activation",), ("add",)] if options else [(), ()])
    assert isinstance(sparse.widen, BlocksparseLinear) and type(sparse.head) is nn.Linear
    assert_same(sparse, dense := densify(sparse), FEATURES)
    assert_same(restore(model, sparse.state_dict()), dense, FEATURES)
    for own in sparse, dense:
        own(FEATURES).square().sum().backward()
    torch.testing.assert_close(sparse.conv.weight.grad, dense.conv.weight.grad, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(sparse.widen.weight.grad, dense.widen.weight.grad * (dense.widen.weight != 0))


@pytest.mark.parametrize("shape", [(8,), (0, 8), (3, 8), (2, 1, 8), (2, 3, 4, 8)])
def test_a_linear_module_takes_any_rank(shape):
    module, features = BlocksparseLinear([([0, 5], [1, 2]), ([5, 7], [2, 3])]), torch.randn(shape)
    assert_same(module, lambda x: functional.linear(x, module.weight, module.bias), features)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"density must name convolutions that can be pruned, got \['bn1'\]"):
        sparsify(Unit(64, 64), {"bn1": 0.5})
    with pytest.raises(TypeError, match="example_inputs must be a tuple"):
        sparsify(Unit(64, 64), example_inputs=[IMAGES])


def test_a_lossless_conversion_checks_its_result():
    model = custom(lambda self, x: self.conv(x) * (type(self.conv) is nn.Conv2d))
    with pytest.raises(RuntimeError, match="on example_inputs, after the conversion a result moves by 100"):
        sparsify(model, example_inputs=(FEATURES,), verbose=False)


def test_recover_brings_the_outputs_nearer():
    dense, data = randomized(nn.Sequential(Unit(64, 64), nn.AdaptiveAvgPool2d(1))), torch.randn(272, 64, 3, 3)
    sparse = sparsify(dense, 0.5, fuse=True, verbose=False).train()
    sparse[0].bn1.bias.requires_grad = False
    before, frozen = copy.deepcopy(sparse).eval(), [sparse[0].bn1.bias.clone(), sparse[0].bn1.running_mean.clone()]
    history = recover(sparse, dense, torch.utils.data.DataLoader(data[:256], 8), epochs=2, verbose=False).history
    assert sparse.training and (len(history["loss"]), len(history["val_loss"])) == (2, 3)
    errors = [(own.eval()(data[256:]) - dense(data[256:])).square().mean() for own in (before, sparse)]
    assert errors[1] < 0.7 * errors[0]
    torch.testing.assert_close([sparse[0].bn1.bias, sparse[0].bn1.running_mean], frozen, rtol=0, atol=0)
    assert torch.equal(sparse[0].conv2.weight != 0, before[0].conv2.weight != 0)
    assert [own.requires_grad for own in sparse.parameters()] == [own.requires_grad for own in before.parameters()]
