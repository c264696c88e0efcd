"""A converted model does what the stock one does, whatever it and the tools around it do with a convolution."""

import copy
import io
import itertools
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from blocksparse import ChannelMap
from blocksparse.torch import BlocksparseConv, BlocksparseConvTranspose, densify, restore, sparsify

pytestmark = pytest.mark.filterwarnings("ignore:`torch.(jit|nn.utils)")

SPARSE = BlocksparseConv, BlocksparseConvTranspose
KEPT = torch.eye(4).roll(1, 0).kron(torch.ones(16, 16))[..., None, None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(*size):
    return torch.randn(2, 64, *(size or (5, 4)))


def grouped():
    return nn.Conv2d(64, 64, 3, padding=1, groups=4)


def with_zeros():
    module = nn.Conv2d(64, 64, 3, padding=1)
    module.weight.data *= KEPT
    return module


def converted(model, *arguments, count=1, **options):
    sparse = sparsify(model, *arguments, verbose=False, **options)
    assert sum(isinstance(own, SPARSE) for own in sparse.modules()) == count
    return sparse


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Reader(nn.Module):
    """Uses its child in every way but the usual one, and in that too."""

    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        own = self.child
        direct = functional.conv2d(x, own.weight, own.bias, own.stride, own.padding, own.dilation, own.groups)
        return own(x) / own.weight[0].numel() ** 0.5 + direct * own.in_channels / own.out_channels


both = pytest.mark.parametrize("stock", [grouped, with_zeros])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_class_attributes_and_strides(name, rank):
    kind = getattr(nn, f"{name}{rank}d")
    stock = kind(8, 12, 3, stride=2, padding=1, groups=2)
    stock.tag = "mine"
    sparse = converted(stock)
    assert [own for own in (nn.Conv1d, nn.Conv2d, nn.Conv3d, kind) if isinstance(sparse, own)] in ([kind], [kind] * 2)
    for attribute in (own for own in vars(stock) if not own.startswith("_")):
        assert getattr(sparse, attribute) == getattr(stock, attribute)
    assert_close(dict(sparse.named_parameters()), dict(stock.named_parameters()))
    last = torch.randn(2, *[6] * rank, 16).movedim(-1, 1)
    inputs = last[:, :8], last[:, :8].contiguous(), last[:, ::2].clone(), last[0, :8], last[:, :8].transpose(-1, 0)[:2]
    layouts = [torch.contiguous_format, *[[], [torch.channels_last], [torch.channels_last_3d]][rank - 1]]
    for x, layout, dtype in itertools.product(inputs, layouts, [torch.float32, torch.float64]):
        got, wanted = (own.to(dtype, memory_format=layout)(x.to(dtype)) for own in (sparse, stock))
        assert_close(got, wanted, check_stride=True)


@both
def test_a_parent_that_reads_its_child(stock):
    model, x = Reader(stock()), images()
    sparse = converted(model)
    assert_close(sparse(x), model(x))
    for own in sparse, model:
        own(x).sin().sum().backward()
    assert_close(sparse.child.weight.grad, model.child.weight.grad * (model.child.weight != 0), atol=1e-4, rtol=1e-4)


def initialize(model):
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)


def assign(model):
    model.child.weight = nn.Parameter(torch.randn(64, 64, 3, 3) / 9)


def spectral_norm_and_a_step(model):
    parametrizations.spectral_norm(model.child)
    model(images()).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert not (model.child.parametrizations.weight.original * (1 - KEPT)).any()


@pytest.mark.parametrize(
    "write",
    [
        initialize,
        assign,
        spectral_norm_and_a_step,
        lambda model: [own.data.normal_(0, 0.1) for own in model.parameters()],
        lambda model: model.load_state_dict(Reader(nn.Conv2d(64, 64, 3)).state_dict()),
        lambda model: model.load_state_dict(Reader(nn.Conv2d(64, 64, 3)).state_dict(), assign=True),
        lambda model: parametrize.register_parametrization(model.child, "weight", nn.Softmax(1)),
        lambda model: initialize(model.to("meta").to_empty(device="cpu")) or nn.init.ones_(model.child.bias),
        lambda model: nn.init.normal_(nn.utils.weight_norm(model.child).weight_v),
    ],
)
def test_all_agree_after_a_write_outside_the_blocks(write):
    sparse, x, wanted = converted(Reader(with_zeros())), images(), Reader(with_zeros())
    with torch.no_grad():
        before = sparse(x)
    write(sparse)
    dense = densify(sparse.eval())
    with torch.no_grad():
        sparse.child(x)  # only a call runs a hook that computes the weight
        got = sparse(x)
        wanted.load_state_dict({"child.weight": sparse.child.weight * KEPT, "child.bias": sparse.child.bias})
    assert not torch.allclose(got, before)
    assert type(dense.child) is nn.Conv2d and torch.equal(dense.child.weight != 0, KEPT.expand(64, 64, 3, 3) != 0)
    assert_close([got, sparse(x), dense(x)], [wanted(x)] * 3)


def test_the_weights_of_a_dense_module_are_never_zeroed():
    sparse, dense, x = converted(Reader(with_zeros())), Reader(nn.Conv2d(64, 64, 3, padding=1)), images()
    got = torch.func.functional_call(sparse, dict(dense.named_parameters()), x)
    sparse.child.bias = dense.child.bias
    sparse.child.weight.data = dense.child.weight.data
    assert_close(sparse(x), got)
    sparse.child.weight = dense.child.weight
    assert_close(sparse(x), got)
    assert dense.child.weight.all()
    dense.child.weight.data *= KEPT
    assert_close(got, dense(x))


def test_a_densified_module_trains_all_its_weights():
    dense = densify(converted(with_zeros()))
    dense(images()).sum().backward()
    assert dense.weight.grad.all()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_format_is_the_stock_one_for_any_padding_and_batch(rank, mode):
    stock = getattr(nn, f"Conv{rank}d")(8, 8, 3, padding=1, padding_mode=mode)
    sparse = BlocksparseConv(ChannelMap.random(8, 8, 2, 0.5), stock.kernel_size, padding=1, padding_mode=mode)
    stock.load_state_dict(dict(sparse.named_parameters()))
    last = torch.randn(2, *[5] * rank, 8).movedim(-1, 1)
    for x in last, last[:1], last[0]:
        assert_close(sparse(x), stock(x))
        assert sparse(x).is_contiguous() == stock(x).is_contiguous()


def test_overlapping_blocks_share_a_weight():
    module, x = BlocksparseConv(ChannelMap.banded(64, 64, 16), 3), images()
    assert_close(module(x), functional.conv2d(x, module.weight, module.bias))
    assert module.weight[..., 0, 0].count_nonzero() == 7 * 16 * 16 - 6 * 8 * 8


def hooked(module):
    module.register_forward_pre_hook(lambda own, args, kwargs: ((args[0] + own.groups,), kwargs), with_kwargs=True)
    module.register_forward_hook(lambda own, args, y: y * own.weight.dim())
    module.register_full_backward_hook(lambda own, of_input, of_output: (2 * of_input[0],))
    return module


@both
@pytest.mark.parametrize(
    "change",
    [
        hooked,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda module: prune.l1_unstructured(module, "weight", 0.8),
        lambda module: prune.l1_unstructured(module, "bias", 0.5),
        lambda module: parametrize.register_parametrization(module, "bias", nn.Tanh()),
        lambda module: module.requires_grad_(False),
    ],
)
def test_hooks_and_computed_weights_come_along(stock, change):
    model, x = nn.Sequential(change(stock())), images().requires_grad_()
    with torch.no_grad():
        for _ in range(20):  # a spectral norm settles
            model(x)
    model.eval()(x)
    for own in model.parameters():
        own.data *= 2
    sparse = converted(model)
    assert {name: own.requires_grad for name, own in sparse.named_parameters()} == {
        name: own.requires_grad for name, own in model.named_parameters()
    }
    with torch.no_grad():
        sparse(x)
    twins = sparse, copy.deepcopy(sparse), densify(sparse), restore(model, sparse.state_dict()), model
    *got, wanted = ([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (own(x) for own in twins))
    assert_close(got, [wanted] * 4, atol=1e-3, rtol=1e-4)


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = with_zeros(), grouped()
        self.first.register_forward_hook(lambda module, inputs, y: setattr(self, "features", y))
        inner = self.second.forward
        self.second.forward = lambda x: 2 * inner(x)

    def forward(self, x):
        self.first(x)
        return self.second(self.features)


def test_closures_over_the_model_follow_the_copy():
    model, x = Tapped(), images()
    with torch.inference_mode():
        sparse = converted(model)
    got = [sparse(x), densify(sparse)(x)]
    got[0].sum().backward()
    assert not hasattr(model, "features") and model.second.weight.grad is None
    assert all(own.grad.any() for own in sparse.parameters())
    assert_close(got, [model(x)] * 2)


def test_a_mask_is_a_source_of_zeros():
    model, x = prune.custom_from_mask(nn.Conv2d(64, 64, 3), "weight", KEPT.expand(64, 64, 3, 3)), images()
    sparse = converted(model)
    assert sparse.channel_map.density == 0.25
    assert_close(prune.remove(sparse, "weight")(x), model(x))


def test_spectral_norm_is_that_of_the_stock_module():
    stock, x, results = with_zeros(), images(), []
    for module in converted(stock), stock:
        torch.manual_seed(1)
        results.append(parametrizations.spectral_norm(module)(x))
    assert_close(*results)


def test_what_cannot_be_converted_stays_and_still_runs():
    model = nn.Sequential(*(grouped() for _ in range(5)), nn.LazyConv2d(64, 1, groups=4), nn.LazyBatchNorm2d())
    model[0].forward = types.MethodType(lambda self, x: 2 * nn.Conv2d.forward(self, x), model[0])
    model[1]._conv_forward = lambda x, weight, bias: x + 1
    model[2].weight = model[3].weight
    model.lock, model.cache = threading.Lock(), {"last": [model[4](images())]}
    sparse, report = sparsify(model, verbose=False, return_report=True)
    assert [own.skipped for own in report.layers] == [
        *("its forward was replaced", "its _conv_forward was replaced", "shares a weight", "shares a weight", None),
        "a subclass, LazyConv2d",
    ]
    assert sparse[2].weight is sparse[3].weight is not model[2].weight
    x, results = images(), []
    for own in sparse, model:
        torch.manual_seed(1)
        results.append(own(x))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert converted(grouped().to("meta"), count=0).weight.is_meta


@both
def test_a_module_under_two_names(stock):
    model, x = nn.Sequential(*[stock()] * 2), images()
    sparse = converted(model)
    for own in sparse, reloaded(sparse), restore(nn.Sequential(*[stock()] * 2), sparse.state_dict()):
        assert own[0] is own[1]
        assert_close(own(x), model(x))


@both
def test_training_with_weight_decay_by_rank_and_an_average(stock):
    model, x, results = stock(), images(), []
    model.weight.register_hook(lambda gradient: gradient * (model.weight != 0))
    for own in converted(model), model:
        average = torch.optim.swa_utils.AveragedModel(own, use_buffers=True)
        groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in own.parameters()]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            own(x).square().mean().backward()
            optimizer.step()
            average.update_parameters(own)
        results.append([own.weight, average(x)])
    assert_close(*results)


def traceable():
    return nn.Sequential(Reader(with_zeros()), nn.ConvTranspose2d(64, 8, 3, 2, groups=2))


def test_traced_programs_run_in_another_process(tmp_path):
    model, x, other = traceable(), images(), images(7, 3)
    sparse = converted(model, count=2)
    for own in sparse.parameters():
        own.data[own == 0] = 5
    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(sparse, (x,), dynamic_shapes=[free]), tmp_path / "exported.pt2")
    torch.jit.trace(sparse, x).save(tmp_path / "traced.pt")
    torch.jit.script(sparse[1]).save(tmp_path / "scripted.pt")
    torch.save([fx.symbolic_trace(sparse), fx.symbolic_trace(sparse[0].child)], tmp_path / "graphs.pt")
    torch.save(other, tmp_path / "x.pt")
    script = """
import torch, blocksparse.torch
programs = [torch.export.load("exported.pt2").module(), torch.jit.load("traced.pt")]
programs += [*torch.load("graphs.pt", weights_only=False), torch.jit.load("scripted.pt")]
x = torch.load("x.pt").requires_grad_()
torch.save([[y, *torch.autograd.grad(y.sum(), x)] for y in (own(x) for own in programs)], "y.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    results = (own(other.requires_grad_()) for own in (model, model, model, model[0].child, model[1]))
    wanted = [[y, *torch.autograd.grad(y.sum(), other)] for y in results]
    assert_close(torch.load(tmp_path / "y.pt"), wanted, atol=1e-4, rtol=1e-4)


def test_a_compiled_parent_reads_zeros():
    model, x = Reader(with_zeros()), images()
    sparse = converted(model)
    weight = sparse.child.weight
    weight.data[weight == 0] = 5
    got = torch.compile(sparse, fullgraph=True, backend="aot_eager")(x)
    assert_close(got, model(x))
    assert_close(*(torch.autograd.grad(y.sum(), own.child.bias) for y, own in ((got, sparse), (model(x), model))))


def test_the_tangent_of_a_graph_of_plain_ops():
    model, x, tangent = with_zeros(), images(), images()
    sparse = converted(model)
    assert_close(*(torch.func.jvp(own, (x,), (tangent,)) for own in (make_fx(sparse)(x), model)))
    frozen = make_fx(sparse.requires_grad_(False))(x)
    with pytest.raises(RuntimeError, match="traced without the derivative"):
        torch.func.jvp(frozen, (x,), (tangent,))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="traced without the derivative"):
        frozen(forward_ad.make_dual(x, tangent))


@pytest.mark.parametrize("trace", [lambda own: own, fx.symbolic_trace])
def test_a_compiled_tangent(trace):
    model, x, tangent = with_zeros(), images(), images()
    sparse = trace(converted(model))
    compiled = torch.compile(lambda x: torch.func.jvp(sparse, (x,), (tangent,)), backend="aot_eager")
    assert_close(compiled(x), torch.func.jvp(model, (x,), (tangent,)))


@pytest.mark.parametrize("training", [False, True])
def test_operations_are_counted(training):
    def count(model):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(training):
            y = model(images().requires_grad_())
            if training:
                y.sum().backward()
        return counter.get_total_flops()

    assert count(converted(with_zeros())) == count(with_zeros()) // 4
    transposed = nn.ConvTranspose2d(64, 8, 3, 2, groups=2)
    assert count(converted(transposed)) == count(nn.ConvTranspose2d(64, 8, 3, 2)) // 2


def test_a_calibrated_state_is_restored_into_a_dense_model():
    def build():
        return nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)).eval()

    x = torch.randn(32, 16, 5, 5)
    sparse = sparsify(build(), 0.4, x, verbose=False)
    assert isinstance(sparse[0], BlocksparseConv)
    with torch.device("meta"):
        blank = build()
    for dense in build(), blank:
        assert torch.equal(restore(dense, sparse.state_dict())(x), sparse(x))
    with pytest.raises(ValueError, match=r"module '0' .* has the channels \(8, 16\), not \(16, 16\)"):
        restore(nn.Sequential(nn.Conv2d(8, 16, 3)), sparse.state_dict())


def test_a_flat_state_of_version_1_loads():
    blocks = [1, 1, 1, 3, 2, 2, 2, 2, 1, 2, 0, 1, 1, 2, 0, 0, 1]  # ([0, 1], [0]) and ([1, 2], [0, 1])
    state = {"weight": torch.arange(1.0, 7), "_extra_state": torch.tensor(blocks, dtype=torch.int32)}
    module = BlocksparseConv(ChannelMap.grouped(3, 2, 1), (1,), bias=False)
    module.load_state_dict(state)
    for own in module, restore(nn.Conv1d(3, 2, 1, bias=False), state):
        assert own(torch.eye(3)).tolist() == own.weight[..., 0].tolist() == [[1, 5, 4], [0, 5, 6]]
    assert state["weight"].shape == (6,)


def test_a_pickle_of_the_first_release_loads():
    model, x, wanted = torch.load(Path(__file__).with_name("flat_modules.pt"), weights_only=False)
    assert [own.weight.shape for own in model] == [(8, 7, 3), (8, 2, 2)]
    assert_close([own(x) for own in (model, densify(model), reloaded(model))], [wanted] * 3)


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.down, self.up = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.up(self.down(x.mean((2, 3), keepdim=True))).sigmoid()


def test_a_layer_is_pruned_only_where_that_gains_time():
    narrow, wide, late = nn.Conv2d(16, 256, 1), nn.Conv2d(256, 256, 1), nn.Conv2d(256, 256, 1)
    depthwise = nn.Conv2d(256, 256, 3, groups=256)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 4), narrow, wide, Gate(256), nn.MaxPool2d(14), late, depthwise)
    wide.register_forward_hook(lambda *_: pytest.fail("a user's hook saw the trial run"))
    state = torch.get_rng_state()
    assert isinstance(converted(model, 0.5)[2], BlocksparseConv)
    assert torch.equal(torch.get_rng_state(), state)
    assert isinstance(converted(nn.ModuleList([Gate(256), late]), 0.5)[1], BlocksparseConv)  # which has no forward
